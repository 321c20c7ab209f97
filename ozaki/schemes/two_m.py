"""Complex products from real ones, one modulus at a time."""

from ozaki.schemes.moduli import root_of_minus_one
from ozaki.schemes.scheme import Form


def products(modulus: int) -> list[tuple[Form, int, int]]:
    """Each real product's form, the same on both sides, and its share in the real and imaginary parts."""
    root = root_of_minus_one(modulus)
    if root is None:
        # Karatsuba: Re = ArBr − AiBi and Im = (Ar + Ai)(Br + Bi) − ArBr − AiBi.
        return [(Form(modulus, 1, 0), 1, -1), (Form(modulus, 0, 1), -1, -1), (Form(modulus, 1, 1), 0, 1)]
    # With s² ≡ −1, C± = (Ar ± s·Ai)(Br ± s·Bi) = Re ± s·Im.
    half, half_over_root = pow(2, -1, modulus), pow(2 * root, -1, modulus)
    return [
        (Form(modulus, 1, root), half, half_over_root),
        (Form(modulus, 1, modulus - root), half, -half_over_root),
    ]
