"""Closed-shell, frozen-core, density-fitted CCSD in the T1-transformed form.

Indices: i, j, k, l are occupied orbitals, a, b, c, d virtual ones, p, q, r either, and Q is auxiliary.
"""
