"""The stages as CUDA kernels. Importing this package does not import CuPy; its stage modules do."""
