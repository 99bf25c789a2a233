"""The optimiser of `distill`, against torch's own Muon."""

import torch

from radial_attn.training.muon import AveragedMuon


def test_it_takes_torchs_steps_and_averages_the_late_ones():
    generator, shapes = torch.Generator().manual_seed(0), [(4, 24), (24, 4), (4, 24)]
    ours, theirs = ([torch.zeros(shape, requires_grad=True) for shape in shapes] for _ in range(2))
    muon, history = AveragedMuon(ours, 0.01), []
    reference = torch.optim.Muon(theirs, 0.01, weight_decay=0, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    for _ in range(40):
        for own, other in zip(ours, theirs, strict=True):
            own.grad = other.grad = torch.randn(own.shape, generator=generator) + 0.2
        muon.step()
        reference.step()
        history.append(ours[0].detach().clone())
    for own, other in zip(ours, theirs, strict=True):
        assert (own - other).norm() < 0.02 * other.norm()  # torch's works in bfloat16

    shares = (torch.arange(1.0, 41)[:, None] + torch.arange(8)).prod(1)  # about the eighth power of the step
    with muon.averaged():
        assert torch.allclose(
            ours[0], torch.einsum("s,sij->ij", shares / shares.sum(), torch.stack(history)), atol=1e-6
        )
    assert torch.equal(ours[0], history[-1])
