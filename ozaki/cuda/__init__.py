"""The steps as CUDA kernels and library calls.

Importing this package does not import CuPy. Only its modules that talk to a GPU do.
"""
