"""What the tests of the public functions share."""

from contextlib import contextmanager

import numpy as np
import pytest

import ozaki


def normal(seed, shape, dtype="float64"):
    rng = np.random.default_rng(seed)
    values = rng.standard_normal(shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.standard_normal(shape)
    return np.asarray(values, dtype)


def integers(seed, shape, dtype="float64"):
    """Returns small whole numbers, none zero, whose products every method must get exactly."""
    rng = np.random.default_rng(seed)
    real, imaginary = rng.integers(1, 9, (2, *shape)) * rng.choice([-1, 1], (2, *shape))
    return np.asarray(real + 1j * imaginary if np.dtype(dtype).kind == "c" else real, dtype)


def host(array):
    return array.get() if hasattr(array, "get") else np.asarray(array)


@contextmanager
def emulated(device, products=1, **options):
    """Forces emulation on `device`, and checks that the block ran `products` products that way."""
    with ozaki.options(method="ozaki2", fallback="raise", device=device, **options), ozaki.record() as log:
        yield log
    assert [(report.method, report.device) for report in log] == [("ozaki2", device)] * products


def assert_equal(result, expected):
    np.testing.assert_array_equal(host(result), expected, strict=True)


def assert_close(result, expected, scale=None):
    """Checks the shape and the type, and that the error is within 50 roundings of `scale`.

    By default, `scale` is the largest entry.
    """
    result, expected = host(result), np.asarray(expected)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    scale = np.abs(expected).max() if scale is None else scale
    assert np.all(np.abs(result - expected) <= 50 * np.finfo(expected.dtype).eps * scale)


# Each computes a @ b for two matrices.
PRODUCTS = {
    "matmul": ozaki.matmul,
    "grouped_matmul": lambda a, b, **options: ozaki.grouped_matmul([a], [b], **options)[0],
    "prepare left": lambda a, b, **options: ozaki.matmul(ozaki.prepare(a, "left", **options), b, **options),
    "prepare right": lambda a, b, **options: ozaki.matmul(a, ozaki.prepare(b, "right", **options), **options),
    "einsum": lambda a, b, **options: ozaki.einsum("ij,jk", a, b, **options),
    "tensordot": lambda a, b, **options: ozaki.tensordot(a, b, 1, **options),
    "dot": ozaki.dot,
    "dgemm": lambda a, b, **options: ozaki.dgemm(1, a, b, **options),
}

# Each computes a @ b into `out`.
WRITERS = {
    "matmul": ozaki.matmul,
    "prepare": lambda a, b, out, **options: ozaki.matmul(
        ozaki.prepare(a, "left", **options), b, out, **options
    ),
    "einsum": lambda a, b, out, **options: ozaki.einsum("ij,jk", a, b, out=out, **options),
    "dot": ozaki.dot,
}


def each_of(functions, *names, but=()):
    """Runs a test with `call` set to each function that is named, by default all."""
    names = [name for name in names or functions if name not in but]
    return pytest.mark.parametrize("call", [functions[name] for name in names], ids=names)
