"""The stages in NumPy: the specification of the kernels, and the path taken without a GPU."""
