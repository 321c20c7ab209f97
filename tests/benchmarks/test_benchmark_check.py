"""The check on a timed result."""

from fractions import Fraction

import numpy as np
import pytest

from benchmarks.check import check, exact_entry
from benchmarks.job import random_array, random_matmul_job
from validation.device import cpu
from validation.promises import Promise


def test_the_reference_is_exact():
    a, b = random_array(cpu(), (2, 300), np.complex128, phi=8)
    parts = [[Fraction(x) for x in vector.tolist()] for vector in (a.real, a.imag, b.real, b.imag)]
    real = sum(ar * br - ai * bi for ar, ai, br, bi in zip(*parts, strict=True))
    imaginary = sum(ar * bi + ai * br for ar, ai, br, bi in zip(*parts, strict=True))
    rounded = complex(float(real), float(imaginary))
    entry = exact_entry((0, 0), rounded, a, b)
    assert entry.expected == rounded
    left_over = complex(real - Fraction(rounded.real), imaginary - Fraction(rounded.imag))
    assert entry.error == pytest.approx(abs(left_over), rel=1e-15, abs=0)


def test_terms_that_underflow_count_in_full():
    a, b = np.full(64, 2.0**-600), np.full(64, 2.0**-477)  # each term is an eighth of the smallest subnormal
    entry = exact_entry((0, 0), 0.0, a, b)
    assert entry.expected == entry.error == entry.sizes.absolute == entry.sizes.norms == 8 * 5e-324


@pytest.mark.parametrize(("native_entries", "bound"), [(0, 4 * 8), (1, 64)])
def test_the_error_is_set_against_the_bound_that_applies(native_entries, bound):
    entry = exact_entry((0, 0), 64 + 2.0**-44, np.ones(64), np.ones(64))  # off by 8u·|a|·|b|
    promise = Promise("entrywise", 64, np.dtype(float), native_entries)
    assert promise.largest_over_bound([entry]) == pytest.approx(8 / bound)


@pytest.mark.parametrize("kind", ["real", "complex"])
@pytest.mark.parametrize("fault", [1e-10, np.nan, np.inf])
def test_one_wrong_entry_outside_the_sample_is_found(kind, fault):
    device = cpu()
    job = random_matmul_job(device, kind, 40, 30, 64, batch=3)
    job.operands[0][1, 20] = np.nan  # a row that is rightly NaN must not hide it
    native = job.native()
    result = native.copy()
    assert "failure" not in check(job, result, native, device, "entrywise", 0)
    result[2, 7, 9] += fault
    assert "entry (2, 7, 9)" in check(job, result, native, device, "entrywise", 0)["failure"]


def test_agreeing_with_a_wrong_native_result_is_not_enough():
    device = cpu()
    job = random_matmul_job(device, "real", 8, 8, 64)
    wrong = job.native() * (1 + 1e-10)
    assert "failure" in check(job, wrong, wrong, device, "entrywise", wrong.size)
