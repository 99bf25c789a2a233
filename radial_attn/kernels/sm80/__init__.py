"""The forward kernel for GPUs that multiply with `mma.sync`: Ampere, Ada and the RTX 50 series."""
