"""Each bound accepts an error just inside it and rejects one just outside."""

import math

import numpy as np
import pytest

from validation.promises import Entry, Promise, Sizes

REAL, COMPLEX, SINGLE = map(np.dtype, (np.float64, np.complex128, np.float32))
U = 2.0**-53
K = 100
SIZES = Sizes(absolute=3.0, norms=5.0, fixed_point=7.0, value=1.0)


def wrong_by(error, sizes=SIZES):
    return Entry((0, 0), computed=2.0, expected=1.0, error=error, sizes=sizes)


@pytest.mark.parametrize(
    ("promise", "bound"),
    [
        (Promise("entrywise", K, REAL), 40 * U * 3),
        (Promise("entrywise", K, SINGLE), 40 * 2.0**-24 * 3),
        (Promise("entrywise", K, REAL, factor=10), 10 * U * 3),
        (Promise("entrywise", K, REAL, factor=1000), 40 * U * 3),
        (Promise("normwise", K, COMPLEX), 40 * U * 5),
        (Promise(20, K, REAL), 2.0**-19 * 7),
        (Promise(106, K, REAL), U),
        (Promise("entrywise", K, REAL, native_entries=1), K * U * 3),
        (Promise("entrywise", K, COMPLEX, native_entries=1), math.sqrt(2) * (K + 2) * U * 3),
    ],
)
def test_bounds(promise, bound):
    assert promise.broken_by([wrong_by(0.999 * bound)]) is None
    assert "outside their bound" in promise.broken_by([wrong_by(1.001 * bound)])


def test_only_as_many_entries_as_reported_may_be_native():
    entries = [wrong_by(50 * U * 3)] * 2
    assert Promise("entrywise", K, REAL, native_entries=2).broken_by(entries) is None
    assert Promise("entrywise", K, REAL, native_entries=1).broken_by(entries)


def test_exact_and_all_zero_terms_allow_no_error():
    assert Promise("exact", K, REAL, native_entries=1).broken_by([wrong_by(5e-324)])
    assert Promise("normwise", K, REAL).broken_by([wrong_by(5e-324, Sizes(0.0, 5.0, 7.0, 0.0))])


@pytest.mark.parametrize(
    ("dtype", "computed", "expected", "kept"),
    [
        (REAL, math.inf, math.inf, True),
        (REAL, math.nan, math.nan, True),
        (REAL, math.nan, math.inf, False),
        (REAL, -math.inf, math.inf, False),
        (REAL, 1.0, math.nan, False),
        (COMPLEX, complex(math.nan, 0), complex(math.inf, math.inf), True),
        (COMPLEX, 1j, complex(math.inf, math.inf), False),
    ],
)
def test_special_values(dtype, computed, expected, kept):
    entry = Entry((0, 0), computed, expected, math.nan, None)
    assert (Promise("entrywise", K, dtype, native_entries=1).broken_by([entry]) is None) == kept
