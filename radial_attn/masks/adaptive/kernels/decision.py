"""From the probes' errors to each head's option, and from the output to the error that it has.

The choice is what `tolerance/budget.py` makes in plain torch, where the host would spend longer launching it.
"""

import triton
import triton.language as tl
from torch import Tensor

from radial_attn.masks.adaptive.kernels import method
from radial_attn.masks.adaptive.kernels.errors import Findings
from radial_attn.masks.adaptive.kernels.levels import Probes
from radial_attn.masks.adaptive.kernels.method import Choice, Curves, Ordering
from radial_attn.masks.adaptive.kernels.tokens import GAINS, LEVELS, PROBE_TILE, PROBES, SKETCH, load_tokens
from radial_attn.masks.checks import HeadChecks, Kind

_MARGIN, _UNSEEN, _UNSEEN_DECAY = (
    tl.constexpr(method.MARGIN),
    tl.constexpr(method.UNSEEN),
    tl.constexpr(method.UNSEEN_DECAY),
)
_LOWEST_PRICE, _PRICE_STEP = tl.constexpr(method.LOWEST_PRICE), tl.constexpr(method.PRICE_STEP)
_PRICE_BITS, _OPTIONS = tl.constexpr(method.PRICE_BITS), tl.constexpr(2 * method.LEVELS)
_FIELDS, _DENSE_KIND = tl.constexpr(len(HeadChecks._fields)), tl.constexpr(int(Kind.DENSE))
_MIDDLE_PRICE = tl.constexpr(2 ** (method.PRICE_BITS - 1))
_LARGEST, _OVERDRAFT = tl.constexpr(3e38), tl.constexpr(method.OVERDRAFT)
_PLACES = 4096  # in a program of `_settle`


@triton.jit
def _curves(
    errors: tl.tensor,
    norms: tl.tensor,
    tried: tl.tensor,
    log_gains: tl.tensor,
    table: tl.tensor,
    gains: tl.tensor,
    expected: tl.tensor,
) -> None:
    head, is_radial, level, gain = tl.program_id(0), tl.program_id(1), tl.arange(0, LEVELS), tl.arange(0, GAINS)
    norm, table = tl.sum(tl.load(norms + head * PROBES + tl.arange(0, PROBES))), table + head * (_OPTIONS + 1)
    if is_radial == 0:
        tl.store(table, norm)
    elif tl.load(tried + head) == 0:
        tl.store(table + 1 + LEVELS + level, float("inf"))
        return
    errors += (is_radial * tl.num_programs(0) + head) * PROBES * LEVELS * GAINS + level[:, None] * GAINS + gain[None, :]
    unit = 1.0 / tl.clamp(norm, 1e-30, 1e30)  # so that the squares stay in range
    total = tl.zeros([LEVELS, GAINS], tl.float32)
    squares, peak = total, total
    for first in range(0, PROBES, 16):
        for probe in tl.static_range(16):
            error = tl.load(errors + (first + probe) * LEVELS * GAINS) * unit
            total, squares, peak = total + error, squares + error * error, tl.maximum(peak, error)
    bound = total + tl.sqrt(tl.maximum(squares - total * total * (1.0 / PROBES), 0.0)) * _MARGIN
    bound, best = tl.min(tl.where(bound < float("inf"), bound, float("inf")), 1, return_indices=True)
    if is_radial == 0:
        worst = tl.sum(tl.where(gain[None, :] == best[:, None], peak, 0.0), 1)
        later = (level[:, None] - level[None, :] - 1).to(tl.float32)
        unseen = tl.max(tl.where(later >= 0, worst[None, :] * tl.exp2(later * -_UNSEEN_DECAY), 0.0), 1) * _UNSEEN
        bound = tl.where(level < LEVELS - 1, tl.maximum(bound, unseen), 0.0)
    tl.store(table + 1 + is_radial * LEVELS + level, bound / unit)
    tl.store(gains + head * _OPTIONS + is_radial * LEVELS + level, tl.load(log_gains + best))
    at_best = tl.sum(tl.where(gain[None, :] == best[:, None], total, 0.0), 1)
    tl.store(expected + head * _OPTIONS + is_radial * LEVELS + level, at_best / unit)


@triton.jit
def _take(values: tl.tensor, options: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, _OPTIONS)[None, :] == options[:, None], values, 0), 1)


@triton.jit
def _at_price(price: tl.tensor, errors: tl.tensor, densities: tl.tensor) -> tl.tensor:
    return tl.argmin(densities + errors * tl.exp2(price.to(tl.float32) * _PRICE_STEP + _LOWEST_PRICE), 1)


@triton.jit(do_not_specialize=["heads", "ceiling"])
def _choose(
    table: tl.tensor,
    costs: tl.tensor,
    chosen: tl.tensor,
    is_capped: tl.tensor,
    budget: tl.tensor,
    ceiling: tl.tensor,
    heads: tl.tensor,
    HEADS: tl.constexpr,
) -> None:
    head, option = tl.arange(0, HEADS), tl.arange(0, _OPTIONS)[None, :]
    table, is_head = table + head * (_OPTIONS + 1), head < heads
    total = tl.maximum(tl.sum(tl.load(table, mask=is_head, other=0.0)), 1e-37)
    errors = tl.load(table[:, None] + 1 + option, mask=is_head[:, None], other=0.0)
    errors = tl.where(errors == 0, 0.0, tl.where(total < float("inf"), errors / total, float("inf")))
    most, dense = tl.load(costs + ceiling).to(tl.int64) * heads, tl.maximum(tl.load(costs + LEVELS - 1), 1)
    blocks = tl.where(is_head[:, None], tl.load(costs + option), 0).to(tl.int64)
    densities = blocks.to(tl.float32) / dense

    # Two binary searches count the prices that miss the tolerance, and those past the first that fit the ceiling.
    needed, allowed = ceiling * 0, ceiling * 0
    for bit in range(_PRICE_BITS):
        step = _MIDDLE_PRICE >> bit
        needed += tl.where(tl.sum(_take(errors, _at_price(needed + step - 1, errors, densities))) > budget, step, 0)
        allowed += tl.where(tl.sum(_take(blocks, _at_price(allowed + step, errors, densities))) <= most, step, 0)
    options = _at_price(tl.minimum(needed, allowed), errors, densities)

    own = _take(blocks, options)
    fits = blocks <= (own + tl.maximum(most - tl.sum(own), 0) // heads)[:, None]
    options = tl.where(allowed < needed, tl.argmin(tl.where(fits, errors, float("inf")), 1), options)
    spent = _take(errors, options)
    left = budget - tl.sum(spent)
    holds = errors <= tl.minimum(spent + tl.maximum(left, 0.0) / heads, _LARGEST)[:, None]
    tl.store(chosen + head, tl.argmin(tl.where(holds, blocks.to(tl.int32), 0x7FFFFFFF), 1), mask=is_head)
    tl.store(is_capped, ((left < 0) & (ceiling != LEVELS - 1)).to(tl.int32))


@triton.jit
def _settle(
    chosen: tl.tensor,
    tried: tl.tensor,
    own_orders: tl.tensor,
    q_order: tl.tensor,
    k_order: tl.tensor,
    slope_size: tl.tensor,
    again: tl.tensor,
    places: tl.tensor,
    PLACES: tl.constexpr,
) -> None:
    head, place = tl.program_id(1).to(tl.int64), tl.program_id(0) * PLACES + tl.arange(0, PLACES)
    is_radial = tl.load(chosen + head) >= LEVELS
    tl.store(again + head, tl.where(is_radial, 0, tl.load(tried + head)))
    if is_radial:
        tl.store(slope_size + head, 0.0)
        inside = place < places
        tl.store(q_order + head * places + place, tl.load(own_orders + place, mask=inside), mask=inside)
        tl.store(k_order + head * places + place, tl.load(own_orders + places + place, mask=inside), mask=inside)


@triton.jit(do_not_specialize=["blocks"])
def _check(
    out: tl.tensor,
    out_strides: tl.tuple,
    tokens: tl.tensor,
    weights: tl.tensor,
    costs: tl.tensor,
    dense: tl.tensor,
    norms: tl.tensor,
    sketch: tl.tensor,
    chosen: tl.tensor,
    is_capped: tl.tensor,
    in_16_bits: tl.tensor,
    expected: tl.tensor,
    checks: tl.tensor,
    excess: tl.tensor,
    blocks: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    head, direction = tl.program_id(0), tl.arange(0, SKETCH)[None, :]
    sketch += tl.arange(0, PADDED_DIM)[:, None] * (PROBES // PROBE_TILE * SKETCH) + direction
    misses = tl.zeros([PROBE_TILE], tl.float32)
    for tile in range(PROBES // PROBE_TILE):
        probe = head * PROBES + tile * PROBE_TILE + tl.arange(0, PROBE_TILE)
        weight = tl.load(weights + probe)
        got = load_tokens(out, out_strides, head, tl.load(tokens + probe), weight > 0, DIM, PADDED_DIM)
        miss = tl.dot(got, tl.load(sketch + tile * SKETCH)) - tl.load(dense + probe[:, None] * SKETCH + direction)
        misses += tl.where(weight > 0, tl.sum(miss * miss, 1) * weight, 0.0)
    option, checks = tl.load(chosen + head), checks + head * _FIELDS
    skipped = tl.load(costs + LEVELS - 1) - tl.load(costs + option)
    error, is_quantized = tl.sum(misses), tl.load(in_16_bits + head) == 0
    tl.store(checks, error)
    tl.store(checks + 1, tl.sum(tl.load(norms + head * PROBES + tl.arange(0, PROBES))))
    tl.store(checks + 2, tl.div_rn((blocks - skipped).to(tl.float32), tl.full([], blocks, tl.float32)))
    tl.store(checks + 3, tl.where(skipped == 0, _DENSE_KIND, option // LEVELS).to(tl.float32))
    tl.store(checks + 4, tl.load(is_capped).to(tl.float32))
    tl.store(checks + 5, is_quantized.to(tl.float32))
    is_known = is_quantized & (error < float("inf")) & (tl.load(weights + head * PROBES) > 0)
    added = tl.maximum(error - tl.load(expected + head * _OPTIONS + option), 0.0)
    tl.store(excess + head, tl.where(is_known, added, float("inf")))


@triton.jit(do_not_specialize=["heads"])
def _too_coarse(
    table: tl.tensor,
    costs: tl.tensor,
    chosen: tl.tensor,
    excess: tl.tensor,
    in_16_bits: tl.tensor,
    budget: tl.tensor,
    heads: tl.tensor,
    HEADS: tl.constexpr,
) -> None:
    own, head = tl.program_id(0), tl.arange(0, HEADS)
    table, is_head = table + head * (_OPTIONS + 1), head < heads
    option, added = tl.load(chosen + head, mask=is_head, other=0), tl.load(excess + head, mask=is_head, other=0.0)
    total = tl.sum(tl.load(table, mask=is_head, other=0.0))
    spent = tl.sum(tl.load(table + 1 + option, mask=is_head, other=0.0))
    # Where a ceiling has bound, the blocks have spent more than the budget, and rounding may add little to that.
    allowed = tl.maximum(total * budget, spent) * (_OVERDRAFT * _OVERDRAFT) - spent
    rate = added / (tl.load(costs + option) + 1).to(tl.float32)
    own_rate = tl.sum(tl.where(head == own, rate, 0.0))
    so_far = tl.sum(tl.where((rate < own_rate) | ((rate == own_rate) & (head <= own)), added, 0.0))
    tl.store(in_16_bits + own, tl.where((so_far <= allowed) & (allowed < float("inf")), 0, 1))


def curves_of(errors: Tensor, norms: Tensor, tried: Tensor, log_gains: Tensor) -> tuple[Curves, Tensor]:
    """`errors` is `[orders, heads, probes, levels, gains]`. Only a head that was `tried` has the second order.

    Returns:
        The curves, and `[heads, options]`: the squared error that each option has at the probes, with no margin.
    """
    heads, options = len(norms), 2 * method.LEVELS
    curves = Curves(norms.new_empty((heads, 1 + options)), norms.new_empty((heads, options)))
    expected = norms.new_empty((heads, options))
    _curves[heads, 2](errors, norms, tried, log_gains, *curves, expected, num_warps=16, enable_fp_fusion=True)
    return curves, expected


def choose(table: Tensor, costs: Tensor, tolerance: float, ceiling: int) -> Choice:
    choice, heads = Choice(costs.new_empty(len(table)), costs.new_empty(())), len(table)
    padded = max(64, triton.next_power_of_2(heads))
    _choose[(1,)](table, costs, *choice, tolerance**2, ceiling, heads, padded, num_warps=8, enable_fp_fusion=True)
    return choice


def settle(chosen: Tensor, tried: Tensor, own_orders: Tensor, ordering: Ordering, slope_size: Tensor) -> Tensor:
    """Give the heads that chose a radial mask the video's own order and no slope, in place.

    Returns:
        1 for each head that was `tried` in that order and stays sorted, so that its keys must be gathered again.
    """
    again, places = tried.new_empty(len(tried)), ordering.keys.shape[1]
    _settle[triton.cdiv(places, _PLACES), len(tried)](
        chosen, tried, own_orders, *ordering[:2], slope_size, again, places, _PLACES, enable_fp_fusion=True
    )
    return again


def check(
    out: Tensor,
    probes: Probes,
    found: Findings,
    sketch: Tensor,
    choice: Choice,
    in_16_bits: Tensor,
    expected: Tensor,
    blocks: int,
) -> tuple[Tensor, Tensor]:
    """Measure an item's output, `[tokens, heads, dim]`, at the probes.

    Returns:
        The fields of `HeadChecks` as `[heads, fields]`, and the squared error that 8-bit rounding has added to each
        head's `expected` one. That is infinite if the head did not run in 8 bits, has no probes, or is not finite.
    """
    checks, excess = (found.norms.new_empty((out.shape[1], *more)) for more in ((_FIELDS.value,), ()))
    inputs = out, out.stride(), probes.tokens, probes.weights, probes.costs, found.dense, found.norms, sketch
    sizes = blocks, out.shape[2], len(sketch)
    _check[(len(checks),)](*inputs, *choice, in_16_bits, expected, checks, excess, *sizes, enable_fp_fusion=True)
    return checks, excess


def too_coarse(table: Tensor, costs: Tensor, options: Tensor, excess: Tensor, tolerance: float) -> Tensor:
    """1 for each of the call's heads that must run in 16 bits, given the `excess` that `check` found.

    Rounding may spend what the choice of blocks has left of the tolerance. It goes first to the heads whose excess is
    smallest for their blocks, so that few blocks are computed twice.
    """
    in_16_bits, heads = costs.new_empty(len(table)), len(table)
    padded = max(64, triton.next_power_of_2(heads))
    _too_coarse[(heads,)](table, costs, options, excess, in_16_bits, tolerance**2, heads, padded, enable_fp_fusion=True)
    return in_16_bits
