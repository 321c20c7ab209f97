"""Takes JAX's own products and solvers, for both `ozaki run` and `patch`.

XLA opens cuBLAS by name, so its calls cannot be caught. In their place, the choice is made as JAX lowers each
primitive (`lowering.py`), and the compiled program then calls ozaki back (`callbacks.py`). JAX's own rules
for derivatives and batches have been applied by then, so every transformation works as it does alone.
"""
