"""Silicon's static dielectric matrix in the random-phase approximation, from an empirical pseudopotential.

Units are rydberg and bohr. The vectors k, q and G are given in the reciprocal basis.
"""
