"""Transformers that come as one file, in full precision, fp8 or GGUF, in place of those in a checkpoint."""
