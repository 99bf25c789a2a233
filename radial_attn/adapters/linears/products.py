"""Multiplying in a weight's own format: the inputs are quantised to it too, with scales from each call's values."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from radial_attn.adapters.linears.formats import BLOCK_SIZES, KITCHEN_FORMATS, Packed, to_fp8, why_no_library
from radial_attn.backends.machine import arch_of, packed, why_no_import, why_triton_is_too_old, working_on
from radial_attn.errors import one_line

_OLDEST_GPU = {
    "int8": (80, "RTX 30 series, A100"),
    "fp8": (89, "RTX 40 series, L40, H100"),
    **dict.fromkeys(BLOCK_SIZES, (100, "RTX 50 series, B200")),
}
_KITCHEN_CUDA = 13
_MOST_ELEMENTS = 2**31 - 1  # a long video's activations have more, which a kernel with 32-bit offsets cannot address
_NVFP4_RANGE = 448 * 6  # the largest block scale times the largest value
_WIDEST_ROW, _ROTATIONS = 16384, (0, 16, 64, 256)  # what our rounding kernels take
_TRIAL_WIDTH, _TRIAL_ERROR = 256, 0.25  # rounding the inputs to NVFP4, the coarsest format, errs by less than 0.1


def has_product(format: str, rows: int, columns: int) -> bool:
    """Whether the matrix units take a weight of this format and shape."""
    return format in _OLDEST_GPU and rows % 16 == 0 and columns % (32 if format in BLOCK_SIZES else 16) == 0


def product(inputs: Tensor, weight: Packed, bias: Tensor | None, gelu: bool = False) -> Tensor:
    """`inputs @ weight.T + bias`, for a matrix of inputs. `gelu` is as in `QuantizedLinear.forward`."""
    by_row, dtype = weight.scale.dim() > 0, inputs.dtype
    if gelu and (weight.format in BLOCK_SIZES or weight.column_scale is not None):
        inputs, gelu = F.gelu(inputs, approximate="tanh"), False
    if weight.column_scale is not None:
        inputs = inputs * weight.column_scale.to(inputs.dtype)
    if weight.format in KITCHEN_FORMATS:
        return _as_operator(
            inputs, weight.format, weight.values, weight.scale, weight.block_scales, weight.group, bias, gelu
        )
    values, scale = _inputs_in_fp8(inputs.contiguous(), by_row, gelu)
    columns = weight.values.view(torch.float8_e4m3fn).t()
    # Fast sums lose bits along a row. Only `quantize_linears` scales by row; a file gets float32 sums, as in ComfyUI.
    return torch._scaled_mm(values, columns, scale, weight.scale.t(), bias, out_dtype=dtype, use_fast_accum=by_row)


@functools.cache
def why_not_fast(format: str, device: torch.device, dtype: torch.dtype, by_row: bool = True) -> str | None:
    """Why this device has no fast product in this format, or None. `by_row` is whether each row has its own scale."""
    (oldest, cards), arch = _OLDEST_GPU[format], arch_of(device)
    if arch < oldest:
        found = f"sm{arch}" if arch else repr(device.type)
        return f"{format} linears need an NVIDIA GPU of sm{oldest} ({cards}) or later, not {found}"
    if format in KITCHEN_FORMATS and (fault := why_no_library(format) or _why_no_cuda_kernels()):
        return fault
    return why_trial_fails(format, device, dtype, by_row)


@functools.cache
def has_kitchen_kernels(device: torch.device) -> bool:
    """Whether comfy-kitchen's CUDA kernels run on this GPU. A CPU runs its plain torch, to show what they compute."""
    if device.type == "cpu":
        return why_no_library("int8") is None
    return arch_of(device) >= _OLDEST_GPU["int8"][0] and not (why_no_library("int8") or _why_no_cuda_kernels())


def why_trial_fails(format: str, device: torch.device, dtype: torch.dtype, by_row: bool) -> str | None:
    """Compare a small product with that of the unpacked weight, so that a failure shows before any real work."""
    generator = torch.Generator().manual_seed(0)
    inputs, weight = torch.randn(2, _TRIAL_WIDTH, _TRIAL_WIDTH, generator=generator, device="cpu")
    # With rows of unequal sizes, and products about as large as the bias, a wrong scale or a lost bias shows.
    sizes = torch.logspace(-1, 0, _TRIAL_WIDTH, device="cpu")[:, None]
    inputs, weight = inputs * sizes.flip(0), weight * sizes / 4
    try:
        with working_on(device), torch.no_grad():
            inputs, trial = inputs.to(device, dtype), _trial_weight(weight.to(device), format, by_row)
            want = F.linear(inputs, trial.unpacked(dtype), inputs[0]).float()
            error = float((product(inputs, trial, inputs[0]) - want).norm() / want.norm())
    except torch.OutOfMemoryError:
        raise  # this is not the format's fault, so it must not be cached
    except Exception as failure:
        return f"{format} linears do not run here in {dtype} ({one_line(failure)})"
    return None if error < _TRIAL_ERROR else f"{format} linears give wrong results here, with an error of {error:.2f}"


def _trial_weight(weight: Tensor, format: str, by_row: bool) -> Packed:
    if format in BLOCK_SIZES:
        return _in_blocks(weight.bfloat16(), format)
    return Packed(format, *to_fp8(weight, by_row)) if format == "fp8" else Packed.of(weight, format)


def _why_no_cuda_kernels() -> str | None:
    """Without them, comfy-kitchen silently takes Triton or plain torch, which can be slower than 16 bits."""
    import comfy_kitchen

    if int(str(torch.version.cuda).split(".")[0]) < _KITCHEN_CUDA:
        return f"comfy-kitchen's kernels need a torch built for CUDA {_KITCHEN_CUDA} or later, not {torch.version.cuda}"
    cuda = comfy_kitchen.list_backends()["cuda"]
    if cuda["disabled"] or "int8_linear" not in cuda["capabilities"]:  # its products all come with cuBLASLt
        cause = "they are disabled" if cuda["disabled"] else cuda["unavailable_reason"] or "cuBLASLt is not found"
        return f"comfy-kitchen's CUDA kernels are not loaded ({cause})"
    return None


def _inputs_in_fp8(inputs: Tensor, by_row: bool, gelu: bool) -> tuple[Tensor, Tensor]:
    # torch.compile fuses plain torch into the operation before it, and a backward pass must reach our refusal.
    is_plain = torch.compiler.is_compiling() or torch.is_grad_enabled() or not _suits_our_kernels(inputs)
    if gelu and (is_plain or not by_row):
        inputs, gelu = F.gelu(inputs, approximate="tanh"), False
    if is_plain:
        return to_fp8(inputs, by_row)
    from radial_attn.kernels.portable.rounding import round_to_fp8

    with working_on(inputs.device):
        values, scales = round_to_fp8(inputs, gelu, None if by_row else torch.linalg.vector_norm(inputs, torch.inf))
    return values, scales if by_row else scales[0, 0]


def _suits_our_kernels(inputs: Tensor) -> bool:
    return inputs.is_cuda and inputs.element_size() == 2 and inputs.shape[1] <= _WIDEST_ROW and _has_triton()


@functools.cache
def _has_triton() -> bool:
    return not (why_no_import("triton", "") or why_triton_is_too_old((3, 6)))


@torch.library.custom_op("radial_attn::quantized_linear", mutates_args=())
def _as_operator(
    inputs: Tensor,
    format: str,
    values: Tensor,
    scale: Tensor,
    block_scales: Tensor | None,
    group: int,
    bias: Tensor | None,
    gelu: bool = False,
) -> Tensor:
    weight = Packed(format, values, scale, block_scales, group=group)
    with working_on(inputs.device):  # comfy-kitchen launches on the current GPU
        if format == "int8" and group in _ROTATIONS and arch_of(inputs.device) == 90 and _suits_our_kernels(inputs):
            return _hopper_product(inputs, weight, bias, gelu)
        pieces = inputs.contiguous().split(_MOST_ELEMENTS // max(weight.shape))
        outputs = [_kitchen_product(piece, weight, bias, gelu) for piece in pieces]
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0].contiguous()


@_as_operator.register_fake
def _(inputs: Tensor, format: str, values: Tensor, *others: object) -> Tensor:
    return inputs.new_empty(inputs.shape[0], values.shape[0])


def _hopper_product(inputs: Tensor, weight: Packed, bias: Tensor | None, gelu: bool) -> Tensor:
    from radial_attn.kernels.portable.rounding import round_to_int8
    from radial_attn.kernels.sm90.linear import int8_product

    outputs, programs = len(weight.values), torch.cuda.get_device_properties(inputs.device).multi_processor_count
    bias = inputs.new_zeros(outputs) if bias is None else bias.to(inputs.dtype)
    own = map(packed, (weight.values.view(torch.int8), weight.scale.expand(outputs, 1), bias))
    return int8_product(*round_to_int8(inputs.contiguous(), weight.group, gelu), *own, programs=programs)


def _kitchen_product(inputs: Tensor, weight: Packed, bias: Tensor | None, gelu: bool) -> Tensor:
    import comfy_kitchen

    dtype = inputs.dtype
    if weight.block_scales is None:
        rotation = {"convrot": True, "convrot_groupsize": weight.group} if weight.group else {}
        values, activation = weight.values.view(torch.int8), "gelu_tanh" if gelu else None
        return comfy_kitchen.int8_linear(inputs, values, weight.scale, bias, dtype, input_act=activation, **rotation)
    own = _in_blocks(inputs, weight.format)
    assert own.block_scales is not None
    values, blocks = weight.values.view(own.values.dtype), weight.block_scales.view(own.block_scales.dtype)
    if weight.format == "MXFP8":
        padded = comfy_kitchen.scaled_mm_mxfp8(own.values, values, own.block_scales, blocks, bias, dtype)
    else:
        scales = own.scale, weight.scale, own.block_scales, blocks
        padded = comfy_kitchen.scaled_mm_nvfp4(own.values, values, *scales, bias, dtype)
    return padded[: len(inputs)]


def _in_blocks(matrix: Tensor, format: str) -> Packed:
    import comfy_kitchen

    padding = len(matrix) % BLOCK_SIZES[format] != 0
    if format == "MXFP8":
        values, blocks = comfy_kitchen.quantize_mxfp8(matrix, pad_32x=padding)
        return Packed(format, values, matrix.new_ones((), dtype=torch.float32), blocks)
    scale = torch.linalg.vector_norm(matrix, torch.inf).float().clamp(min=1e-12) / _NVFP4_RANGE
    values, blocks = comfy_kitchen.quantize_nvfp4(matrix, scale, pad_16x=padding)
    return Packed(format, values, scale, blocks)
