"""The stages in NumPy. They are the references that the kernels must match, and they run without a GPU."""
