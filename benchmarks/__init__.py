"""Times `ozaki` against native cuBLAS and checks each result: `python -m benchmarks`."""
