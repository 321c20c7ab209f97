"""Tests of the in-place Level 3 routines, which the solvers and the preloaded library call."""

import numpy as np
import pytest
from api_helpers import assert_equal, integers
from oracle import host

import ozaki
from ozaki.api import level3
from ozaki.arrays import adapters
from ozaki.core.context import address_of
from ozaki.core.layout import Overlap
from ozaki.core.library import split_key
from ozaki.core.raw import Raw
from ozaki.core.settings import resolve
from ozaki.core.steps import Copy

each_method = pytest.mark.parametrize("method", ["ozaki2", "native"])


def raw(array):
    key, address, _owner = adapters.describe(array)
    library, layout = split_key(key)
    return Raw(address, layout, library)


@each_method
@pytest.mark.parametrize("order", "CF")
def test_blocks_of_one_array_are_updated_without_a_copy(method, order, device, xp, steps_run):
    given = np.array(integers(0, (30, 30), complex), order=order)
    x, expected = xp.array(given, order=order), given.copy()
    with ozaki.record() as log:
        settings = resolve({"method": method, "device": device})
        level3.gemm(-1, raw(x[9:, :9]), raw(x[:9, 9:]), 1, raw(x[9:, 9:]), 0, 0, settings)
        level3.rank_k(-1, raw(x[9:, :9]), 1, raw(x[9:, 9:]), 0, 1, False, settings)
    expected[9:, 9:] -= given[9:, :9] @ given[:9, 9:] + np.tril(given[9:, :9] @ given[9:, :9].T)
    assert_equal(x, expected)
    assert [report.method for report in log] == [method] * 2
    assert Copy not in map(type, steps_run)


def test_views_are_said_to_overlap_whenever_they_do_and_blocks_only_then():
    rng, x = np.random.default_rng(0), np.zeros((9, 7))
    for steps in [(1,)] * 500 + [(1, 2, 3, -1, -2)] * 1500:
        cuts = [slice(*sorted(rng.choice(n + 1, 2, replace=False))) for n in x.shape * 2]
        a, b = (x[tuple(each)][:: rng.choice(steps), :: rng.choice(steps)] for each in (cuts[:2], cuts[2:]))
        said = address_of(b) - address_of(a) in Overlap.of(raw(a).layout, raw(b.T).layout)
        assert said >= np.shares_memory(a, b)
        if steps == (1,) and min(a.shape[0], b.shape[0]) > 1:
            assert said == np.shares_memory(a, b)


@each_method
def test_a_stack_takes_a_shared_factor_an_addend_a_bias_and_an_activation(method, device, xp):
    a, b, addend, bias = (integers(1, shape) for shape in [(3, 6, 4), (6, 5), (3, 4, 5), (4, 1)])
    arrays = [xp.asarray(each) for each in (a, b, np.full((3, 4, 5), np.nan), addend, bias)]
    x, y, c, old, added = map(raw, arrays)
    settings = resolve({"method": method, "device": device})
    level3.gemm(2, x, y, -3, c, 1, 0, settings, addend=old, bias=added, activation="relu")
    assert_equal(arrays[2], np.maximum(2 * a.mT @ b - 3 * addend + bias, 0))


def test_problems_are_posed_without_reading_anything():
    a, c = (raw(np.empty(shape))._replace(address=0) for shape in [(5, 7), (5, 5)])
    (problem,) = level3.rank_k(1, a, 0, c, 0, 1, False, resolve({}), execute=level3.problems)
    assert problem.sizes == (5, 5, 7) and problem.job.entries == 15


@pytest.mark.parametrize("method", ["ozaki2", "native"])
@pytest.mark.parametrize("varying", ["c", "addend", "bias"])
def test_a_batch_that_both_factors_broadcast_over_keeps_each_members_own_terms(xp, method, varying):
    rng = np.random.default_rng(5)
    a, b, own = (rng.integers(-9, 9, shape) * 1.0 for shape in ((4, 5), (5, 6), (3, 4, 6)))
    c, beta = xp.array(own if varying == "c" else own * 0), 2 * (varying != "bias")
    extra = {} if varying == "c" else {varying: xp.asarray(own)}
    with ozaki.record() as log:
        level3.gemm(
            3,
            xp.asarray(a),
            xp.asarray(b),
            beta,
            c,
            0,
            0,
            resolve({"method": method, "device": "cpu"}),
            **extra,
        )
    assert log[0].method == method and (host(c) == 3 * a @ b + (beta or 1) * own).all()


@pytest.mark.parametrize("method", ["ozaki2", "native"])
def test_public_products_that_both_factors_broadcast_over(xp, method):
    rng = np.random.default_rng(6)
    a, b, own = (rng.integers(-9, 9, shape) * 1.0 for shape in ((4, 5), (5, 6), (3, 4, 6)))
    left, right = (xp.broadcast_to(xp.asarray(x), (3, *x.shape)) for x in (a, b))
    with ozaki.options(method=method, device="cpu"):
        assert (host(ozaki.matmul(left, right, bias=xp.asarray(own))) == a @ b + own).all()
        ozaki.einsum("bik,bkj->bij", left, right, out=(out := xp.array(own)), beta=2)
    assert (host(out) == a @ b + 2 * own).all()
