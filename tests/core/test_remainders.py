"""These tests follow decode.cu's arithmetic on its tables in Python's integers, for every scheme."""

import random

import numpy as np
import pytest

from ozaki.cuda import remainders
from ozaki.schemes import ozaki2


def rebuilt(sums, terms, table):
    """Returns the integer that the kernel makes of one part. The sums that a scheme lacks read as zero."""
    residues = []
    for first, sign, modulus in terms.reshape(-1, 3).tolist():
        own, following = sums.get(first, 0), sums.get(first + 1, 0)
        residues.append((own + sign * following) % modulus if sign else own)
    weighted = (table[:, :-1].astype("<u4").view("<u2") @ np.array(residues)).tolist()
    quotient = weighted.pop() + 2**15 >> 16
    return sum(x + quotient * int(table[limb, -1]) << 16 * limb for limb, x in enumerate(weighted))


@pytest.mark.parametrize("kinds", [(False, False), (False, True), (True, False), (True, True)])
def test_the_kernel_of_a_run_rebuilds_the_integers_of_each_of_its_schemes(kinds):
    rng, parts = random.Random(1), 1 + any(kinds)
    for count in range(1, ozaki2.most_moduli(kinds) + 1):
        scheme = ozaki2.scheme(count, kinds)
        run, place = remainders.run_of(scheme)
        assert run.schemes[place] is scheme
        terms = remainders.terms(run.schemes[-1], parts)
        table = np.reshape(
            remainders.table(scheme, parts, run.limbs, terms.shape[1]), (parts, run.limbs + 1, -1)
        )

        result = [rng.choice([-1, 1]) * int(scheme.capacity * rng.uniform(0.9, 1)) for _ in range(2)]
        factors = ((1, 0), result) if kinds[1] else (result, (1, 0))
        left, right = (
            [form.real * real + form.imag * imag for form in side.family]
            for side, (real, imag) in zip((scheme.left, scheme.right), factors, strict=True)
        )
        sums = {i: left[a] * right[b] % x.modulus for i, x in enumerate(scheme.sums) for a, b in x.pairs}
        for part in range(parts):
            expected = result[part] << remainders.shift(scheme, run.limbs)
            assert rebuilt(sums, terms[part], table[part]) == expected


@pytest.mark.parametrize("is_complex", [False, True])
def test_common_numbers_of_moduli_are_not_padded(is_complex):
    for count in range(13, 21):
        scheme = ozaki2.scheme(count, (is_complex, is_complex))
        run, _ = remainders.run_of(scheme)
        assert remainders.shift(scheme, run.limbs) < remainders.LIMB_BITS
        assert remainders.terms(scheme, 1).shape == remainders.terms(run.schemes[-1], 1).shape


def test_a_rank_k_update_shares_the_kernel_of_a_general_product():
    scheme = ozaki2.scheme(15, (True, True))
    assert remainders.run_of(scheme.mirrored) == remainders.run_of(scheme)
