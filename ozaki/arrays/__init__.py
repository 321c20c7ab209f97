"""One adapter for each array library: NumPy, CuPy, PyTorch and JAX.

An adapter describes an operand once for each call. The layers below see only its layout and its address.
"""
