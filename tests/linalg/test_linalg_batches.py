"""A batch of small matrices gives what its members would, one at a time."""

import sys
import warnings

import numpy as np
import pytest
import scipy.linalg
from linalg_helpers import assert_close, definite, dominant
from oracle import host, sample

from ozaki import linalg
from ozaki.linalg import runner


def with_clear_pivots(a):
    """cuBLAS and LAPACK measure complex entries differently, so they agree only on pivots that stand out."""
    a, diagonal = a.copy(), np.arange(a.shape[-1])
    a[..., diagonal, diagonal] *= 20
    return a[..., ::-1, :]


CALLS = {
    "cholesky": lambda m, a, b: m.cholesky(a),
    "cholesky lower": lambda m, a, b: m.cholesky(a, lower=True),
    "cho_factor": lambda m, a, b: linalg.cho_factor(a)[0],  # SciPy does not promise the other triangle.
    "cho_solve": lambda m, a, b: m.cho_solve(m.cho_factor(a), b),
    "lu_factor": lambda m, a, b: m.lu_factor(with_clear_pivots(a))[0],
    "lu_factor wide": lambda m, a, b: m.lu_factor(a[..., :0:-1, :])[0],
    "lu_solve": lambda m, a, b: m.lu_solve(m.lu_factor(a[..., ::-1, :]), b),
    "lu_solve adjoint": lambda m, a, b: m.lu_solve(m.lu_factor(a[..., ::-1, :]), b, 2),
    "solve_triangular": lambda m, a, b: m.solve_triangular(a, b, "C", lower=True),
    "solve": lambda m, a, b: m.solve(a[..., ::-1, :], b),
    "solve pos": lambda m, a, b: m.solve(a, b, assume_a="pos"),
    "solve sym": lambda m, a, b: m.solve(a, b, assume_a="sym", lower=True),
    "solve transposed": lambda m, a, b: linalg.solve(a, b, assume_a="lower triangular", transposed=True),
    "inv": lambda m, a, b: m.inv(a),
    "inv her": lambda m, a, b: linalg.inv(a, assume_a="her"),
}
EVERY = pytest.mark.parametrize("function", CALLS.values(), ids=CALLS)


def systems(count, order, dtype=float):
    rng = np.random.default_rng(order)
    return np.stack([definite(rng, order, dtype) for _ in range(count)]), sample(
        rng, (count, order, 2), dtype
    )


@EVERY
@pytest.mark.parametrize(("order", "dtype"), [(2, "d"), (7, "F"), (7, "f"), (40, "D")])
def test_each_member_gets_its_own_result(xp, monkeypatch, function, order, dtype):
    monkeypatch.setattr(runner, "MOST_MEMBERS", 4)  # So there are runs of four, and a last member alone.
    a, b = systems(9, order, dtype)
    given = xp.asarray(a), xp.asarray(b)
    expected = np.stack([function(scipy.linalg, *each) for each in zip(a, b, strict=True)])
    assert_close(host(function(linalg, *given)), expected)
    assert (host(given[0]) == a).all() and (host(given[1]) == b).all()


@EVERY
def test_batches_of_any_layout(xp, function):
    a, b = systems(12, 5)
    a, b = a.reshape(3, 4, 5, 5), b[:6]
    for left, right in [
        (lambda a: a[::-1, :3], lambda b: b[:3]),
        (lambda a: a[:, :1], lambda b: b[::2, ::-1]),
        (lambda a: a[0, 0], lambda b: b.astype("f")),
        (lambda a: a.transpose(1, 0, 3, 2), lambda b: b[0, :, 0]),
    ]:
        found = host(function(linalg, left(xp.asarray(a)), right(xp.asarray(b))))
        matrices, sides = left(a), right(b)
        axes = 1 if sides.ndim == 1 and found.ndim == matrices.ndim - 1 else 2
        batch = found.shape[:-axes]
        for index in np.ndindex(batch):
            side = np.broadcast_to(sides, batch + sides.shape[-2:])[index] if found.shape[-1] == 2 else None
            own = np.broadcast_to(matrices, (*batch, 5, 5))[index]
            assert_close(found[index], function(scipy.linalg, own, sides if side is None else side))


def test_operands_on_the_host_join_a_batch_on_the_device(xp):
    a, b = systems(5, 4)
    assert_close(host(linalg.solve(xp.asarray(a), b)), np.linalg.solve(a, b))
    assert_close(host(linalg.solve(a, xp.asarray(b), refine=True)), np.linalg.solve(a, b))


def test_a_batch_may_be_overwritten(xp):
    a, b = systems(5, 4)
    a[2] = np.tril(a[2])  # This member is solved again alone, from operands that must still be whole.
    inverse, x = xp.array(a), xp.array(b)
    assert linalg.solve(xp.array(a), x, overwrite_a=True, overwrite_b=True) is x
    assert linalg.inv(inverse, overwrite_a=True) is inverse
    assert_close(host(x), np.linalg.solve(a, b))
    assert_close(host(inverse), np.linalg.inv(a))


def outcome(function, *operands):
    with warnings.catch_warnings(record=True, action="always") as heard:
        try:
            function(linalg, *operands)
        except ValueError as error:  # LinAlgError is one.
            return [(type(error), str(error))]
    return [(each.category, str(each.message), each.filename) for each in heard]


SPOILS = {
    "singular": lambda a: a * (np.arange(6) != 3) * (np.arange(6) != 3)[:, None],
    "indefinite": lambda a: a - np.diag([0, 0, 9, 0, 0, 0]),
    "ill-conditioned": lambda a: a * np.outer(*[np.where(np.arange(6) == 4, 1e-10, 1)] * 2),
    "nearly ill-conditioned": lambda a: a * np.outer(*[np.where(np.arange(6) == 4, 1e-6, 1)] * 2),
    "NaN": lambda a: np.where(np.eye(6, k=-2), np.nan, a),
}


@EVERY
@pytest.mark.parametrize("dtype", "df")
def test_errors_and_warnings_are_those_of_one_at_a_time(xp, function, dtype):
    heard = 0
    for spoil in SPOILS.values():
        a, b = systems(6, 6, dtype)
        a[2], a[4] = spoil(a[2]), spoil(a[4])
        # Keeping SciPy out of it gives the messages one wording.
        alone = [outcome(function, xp.asarray(x[None]), xp.asarray(y)) for x, y in zip(a, b, strict=True)]
        errors = [each for each in alone if each and len(each[0]) == 2]
        expected = errors[0] if errors else [warning for each in alone for warning in each]
        assert outcome(function, xp.asarray(a), xp.asarray(b)) == expected
        heard += len(expected)
    assert heard


@pytest.mark.parametrize("which", [slice(None), slice(1, 2)])
@pytest.mark.parametrize("kind", ["lower", "upper"])
@pytest.mark.parametrize("transposed", [False, True])
def test_triangles_are_noticed_in_a_batch(xp, kind, which, transposed):
    a = np.stack([dominant(np.random.default_rng(seed), 22) for seed in range(3)])
    a[which] = scipy.linalg.pascal(22, kind)
    b = a.sum(axis=1 if transposed else 2)[..., None]
    assert (host(linalg.solve(xp.asarray(a), xp.asarray(b), transposed=transposed))[which] == 1).all()


@EVERY
def test_the_work_in_python_does_not_grow_with_the_batch(xp, function):
    """That is what makes a batch as fast as the library's routine."""

    def python_calls(count):
        a, b = (xp.asarray(np.repeat(each, count, axis=0)) for each in systems(1, 4))
        function(linalg, a, b)
        calls = []
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame))
        function(linalg, a, b)
        sys.setprofile(None)
        return sum(frame.f_code.co_name != "is_busy" for frame in calls)  # That only polls the GPU.

    if xp is np or function is not CALLS["lu_factor wide"]:  # cuBLAS batches only square LU.
        assert python_calls(500) < python_calls(2) + 100
