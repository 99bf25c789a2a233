"""The sharing of a tolerance among heads, against a search of every combination."""

import pytest
import torch

from radial_attn.masks.adaptive.tolerance.budget import choose
from radial_attn.masks.adaptive.tolerance.options import DENSE, DENSITIES

COSTS = (torch.tensor(DENSITIES) * 1000).long()


def curves(heads, seed):
    """Errors that fall as powers of the density, for outputs of very different sizes."""
    size, start, power = torch.rand(3, heads, 1, generator=torch.Generator().manual_seed(seed))
    norms = 100 ** size[:, 0]
    return norms[:, None] * 0.05 * start * (COSTS / 12) ** -(1 + 2 * power) * (1 - COSTS / 1000), norms


def totals(by_head):
    return torch.cartesian_prod(*by_head).view(-1, len(by_head)).sum(1)


@pytest.mark.parametrize(("heads", "excess"), [(1, 1.0), (3, 1.2)])
def test_it_holds_the_tolerance_with_about_the_fewest_blocks(heads, excess):
    for seed in range(20):
        errors, norms = curves(heads, seed)
        options, is_capped = choose(errors, norms, COSTS, 0.03, DENSE)
        assert errors[range(heads), options].sum() <= 0.03**2 * norms.sum() and not is_capped
        assert COSTS[options].sum() <= excess * totals([COSTS] * heads)[totals(errors) <= 0.03**2 * norms.sum()].min()


def test_a_ceiling_is_never_passed_and_binds_only_where_the_tolerance_is_missed():
    capped = []
    for seed in range(40):
        errors, norms = curves(1 + seed % 4, seed)
        options, is_capped = choose(errors, norms, COSTS, 0.03, 4)
        assert COSTS[options].sum() <= COSTS[4] * len(norms)
        assert is_capped == (errors[range(len(norms)), options].sum() > 0.03**2 * norms.sum())
        capped.append(bool(is_capped))
    assert any(capped) and not all(capped)


def test_an_option_that_a_head_lacks_is_never_taken_and_norms_that_overflow_run_dense():
    errors, norms = curves(2, 0)
    errors[0, :10] = torch.inf
    assert choose(errors, norms, COSTS, 1.0, DENSE).options.tolist() == [10, 0]
    assert choose(errors, norms * torch.inf, COSTS, 0.03, DENSE).options.tolist() == [DENSE, DENSE]
