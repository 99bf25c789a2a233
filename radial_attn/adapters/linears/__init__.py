"""Linear layers whose weights stay in 8 or 4 bits, and that multiply in that format where the GPU can.

`formats` holds a weight, `products` multiplies by it, `layer` is the module, and `api` changes a whole model.
`fusing` and `fused_forwards` shorten the arithmetic between such layers.
comfy-kitchen defines the formats and has the kernels. Plain and scaled fp8 need torch alone.
With Triton, kernels of ours round the inputs to fp8, and do all of int8 on Hopper.
"""
