"""Products under PyTorch's and JAX's transformations: gradients, `vmap`, compilation and tracing.

Every call is lowered to products of two operands (`pair.py`), and each of those is one operator of its
framework. The derivatives and the batches of such a product are again such products, so transformations nest.
"""
