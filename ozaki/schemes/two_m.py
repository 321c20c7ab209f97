"""The 2M method, which makes a complex product from two real ones for each modulus that has a root of −1."""

from typing import NamedTuple

from ozaki.schemes.moduli import root_of_minus_one
from ozaki.schemes.scheme import Form


class RealProduct(NamedTuple):
    """One of the real products that make up a complex one.

    Both factors are encoded in `form`. The product is added `real` times to the real part of the result, and
    `imag` times to the imaginary part.
    """

    form: Form
    real: int
    imag: int


def products(modulus: int) -> list[RealProduct]:
    """Returns the real products that give a complex one modulo `modulus`: two by 2M, or else three."""
    root = root_of_minus_one(modulus)
    if root is None:
        # Karatsuba's method has Re = ArBr − AiBi and Im = (Ar + Ai)(Br + Bi) − ArBr − AiBi.
        return [
            RealProduct(Form(modulus, 1, 0), real=1, imag=-1),
            RealProduct(Form(modulus, 0, 1), real=-1, imag=-1),
            RealProduct(Form(modulus, 1, 1), real=0, imag=1),
        ]
    # With s² ≡ −1, the products C± = (Ar ± s·Ai)(Br ± s·Bi) equal Re ± s·Im.
    # Therefore Re = (C₊ + C₋)/2 and Im = (C₊ − C₋)/2s.
    half = pow(2, -1, modulus)
    half_over_root = pow(2 * root, -1, modulus)
    return [
        RealProduct(Form(modulus, 1, root), real=half, imag=half_over_root),
        RealProduct(Form(modulus, 1, modulus - root), real=half, imag=-half_over_root),
    ]
