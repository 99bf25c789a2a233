"""From the tensors in a file to the weights of a model, for every component and every container.

One rule holds throughout: each tensor is used as its authors meant, or the file is refused with the tensor's name.
`stored` reads a file, `finder` says where each tensor goes, and `fit` checks that nothing is left over or missing.
"""
