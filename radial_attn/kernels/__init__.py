"""GPU kernels. They see tensors and numbers only, and they alone import Triton."""
