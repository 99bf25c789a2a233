"""The sharing of a tolerance among heads, against a search of every combination, in plain torch and in its kernel."""

import pytest
import torch
import torch.nn.functional as F

from radial_attn.masks.adaptive.kernels.method import LEVELS, LOG_GAINS, PROBES
from radial_attn.masks.adaptive.tolerance import budget
from radial_attn.masks.adaptive.tolerance.options import DENSE, DENSITIES
from tests.contract import DEVICE, INTERPRETER_NOISE, Subject, available

pytestmark = INTERPRETER_NOISE
COSTS = (torch.tensor(DENSITIES) * 1000).long()


@pytest.fixture(params=[Subject("triton", torch.float16)], ids=["kernels"])
def kernels(request, monkeypatch):
    available(request, monkeypatch)
    from radial_attn.masks.adaptive.kernels import decision

    return decision


def curves(heads, seed):
    """Errors that fall as powers of the density, for outputs of very different sizes."""
    size, start, power = torch.rand(3, heads, 1, generator=torch.Generator().manual_seed(seed))
    norms = 100 ** size[:, 0]
    return norms[:, None] * 0.05 * start * (COSTS / 12) ** -(1 + 2 * power) * (1 - COSTS / 1000), norms


def choose(errors, norms, tolerance, ceiling=DENSE, by=budget):
    table = F.pad(torch.cat([norms[:, None], errors], 1), (0, LEVELS), value=torch.inf)
    choice = by.choose(table.to(DEVICE), F.pad(COSTS, (0, LEVELS)).int().to(DEVICE), tolerance, ceiling)
    return choice.options.tolist(), bool(choice.is_capped)


def totals(by_head):
    return torch.cartesian_prod(*by_head).view(-1, len(by_head)).sum(1)


@pytest.mark.parametrize(("heads", "excess"), [(1, 1.0), (3, 1.2)])
def test_it_holds_the_tolerance_with_about_the_fewest_blocks(heads, excess):
    for seed in range(20):
        errors, norms = curves(heads, seed)
        options, is_capped = choose(errors, norms, 0.03)
        assert errors[range(heads), options].sum() <= 0.03**2 * norms.sum() and not is_capped
        assert COSTS[options].sum() <= excess * totals([COSTS] * heads)[totals(errors) <= 0.03**2 * norms.sum()].min()


def test_a_ceiling_is_never_passed_and_binds_only_where_the_tolerance_is_missed():
    capped = []
    for seed in range(40):
        errors, norms = curves(1 + seed % 4, seed)
        options, is_capped = choose(errors, norms, 0.03, 4)
        assert COSTS[options].sum() <= COSTS[4] * len(norms)
        assert is_capped == (errors[range(len(norms)), options].sum() > 0.03**2 * norms.sum())
        capped.append(is_capped)
    assert any(capped) and not all(capped)


def test_an_option_that_a_head_lacks_is_never_taken_and_norms_that_overflow_run_dense():
    errors, norms = curves(2, 0)
    errors[0, :10] = torch.inf
    assert choose(errors, norms, 1.0)[0] == [10, 0]
    assert choose(errors, norms * torch.inf, 0.03)[0] == [DENSE, DENSE]


def test_the_kernel_chooses_the_same(kernels):
    for seed, (heads, tolerance, ceiling) in enumerate([(1, 0.03, 4), (5, 0.02, 3), (7, 0.03, DENSE), (70, 0, 8)]):
        errors, norms = curves(heads, seed)
        errors[0, :2] = torch.inf
        assert choose(errors, norms, tolerance, ceiling, kernels) == choose(errors, norms, tolerance, ceiling)
    assert choose(errors[:2], norms[:2] * torch.inf, 0.03, by=kernels)[0] == [DENSE, DENSE]


def test_a_miss_that_leaves_the_sample_counts_for_a_few_more_levels(kernels):
    errors = torch.zeros(1, PROBES, LEVELS, len(LOG_GAINS), device=DEVICE)
    errors[0, 7, :5] = 2 - torch.linspace(0, 1, len(LOG_GAINS))
    norms, tried = torch.ones(1, PROBES, device=DEVICE), torch.zeros(1, dtype=torch.int32, device=DEVICE)
    table, log_gains = budget.curves_of(errors, norms.sum(1))
    after = table[0, 1 + 5 : 1 + DENSE]
    assert after[0] >= 1 and (after.diff() < 0).all() and after[5] < 0.01 and table[0, 1 + DENSE] == 0
    assert log_gains[0, 0] == LOG_GAINS[-1]
    by_kernel, expected = kernels.curves_of(errors[None], norms, tried, errors.new_tensor(LOG_GAINS))
    torch.testing.assert_close(by_kernel.table, table)
    assert torch.equal(by_kernel.log_gains[:, :5], log_gains[:, :5])
    assert expected[0, :LEVELS].tolist() == pytest.approx([1] * 5 + [0] * (LEVELS - 5))
