"""The measurements behind `radial-attn bench` and `radial-attn doctor`."""
