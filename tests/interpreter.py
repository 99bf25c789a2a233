"""Triton's interpreter, which runs the portable kernels on a CPU, without the work that has no effect on results."""

import dataclasses
import functools
import os
from importlib.metadata import version
from importlib.util import find_spec

from packaging.version import Version


def works():
    """Triton 3.6's interpreter fails on NumPy 2.4 and later."""
    if not find_spec("triton"):
        return False
    return Version(version("triton")) >= Version("3.7") or Version(version("numpy")) < Version("2.4")


def turn_on():
    os.environ.setdefault("TRITON_INTERPRET", "1")
    # These patch private parts, which other releases change.
    if version("triton").startswith(("3.8.", "3.9.")):
        _speed_up()
    if version("triton").startswith("3.9."):
        _type_comparisons()


def _type_comparisons():
    """It gives a comparison its operands' type. A scalar one then broadcasts to integers, which no mask may be."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    binary_op = InterpreterBuilder.binary_op

    def typed(*args):
        result = binary_op(*args)
        return TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    InterpreterBuilder.binary_op = typed


def _speed_up():
    from triton.runtime import interpreter

    # It checks each integer operation for overflow, and then ignores the answer unless it is in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # It patches all of `triton.language` at each call of a helper function. Once for each launch and module is enough.
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)
        return None

    def launch_anew(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_anew
    interpreter.ReduceOps.apply_impl = _with_vectorised_xor(interpreter.ReduceOps.apply_impl)
    interpreter._get_np_dtype = _cached_for_scalars(interpreter._get_np_dtype)


def _with_vectorised_xor(reduce):
    """`tl.sort` is built on this reduction, for which it would loop over the elements."""
    import numpy as np
    import triton.language as tl

    def vectorised(self, tensors):
        if self.combine_fn is not tl.standard._xor_combine:
            return reduce(self, tensors)
        result = np.bitwise_xor.reduce(tensors[0].handle.data, self.axis, keepdims=self.keep_dims)
        return self.to_tensor(result, tensors[0].dtype)

    return vectorised


def _cached_for_scalars(numpy_dtype):
    """It builds its whole table of dtypes for each lookup."""
    import triton.language as tl

    cached = functools.cache(numpy_dtype)
    return lambda dtype: cached(dtype) if type(dtype) is tl.dtype else numpy_dtype(dtype)
