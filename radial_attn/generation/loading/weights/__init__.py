"""Loading any component's weights from safetensors or GGUF files, under any project's tensor names.

No tensor is dropped silently: if one cannot be loaded correctly, the file is refused and the error names the tensor.
`stored` reads a file, `finder` says where each tensor goes, and `fit` checks that nothing is left over or missing.
"""
