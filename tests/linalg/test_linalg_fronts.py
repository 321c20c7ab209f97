"""`ozaki.linalg` and `?trsm` against SciPy: arguments, results and errors."""

import tracemalloc
import warnings

import numpy as np
import pytest
import scipy.linalg
from linalg_helpers import assert_close, definite, dominant, forced, triangle_only
from oracle import host, sample

import ozaki
from ozaki import linalg

N = 24
# Each takes a well-conditioned Hermitian matrix and right-hand sides, in SciPy's module or ours.
CALLS = {
    "cholesky": lambda m, a, b: m.cholesky(a),
    "cholesky lower": lambda m, a, b: m.cholesky(a, lower=True),
    "cho_solve": lambda m, a, b: m.cho_solve(m.cho_factor(a), b),
    "cho_solve lower": lambda m, a, b: m.cho_solve(m.cho_factor(a, True), b),
    "lu_factor": lambda m, a, b: m.lu_factor(a)[0],
    "lu_solve": lambda m, a, b: m.lu_solve(m.lu_factor(a), b, 1),
    "solve_triangular": lambda m, a, b: m.solve_triangular(a, b, "C", lower=True),
    "solve": lambda m, a, b: m.solve(a, b),
    "solve pos": lambda m, a, b: m.solve(a, b, assume_a="pos"),
    "inv": lambda m, a, b: m.inv(a),
}
EVERY = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def system(dtype=float, columns=(3,)):
    rng = np.random.default_rng(12)
    return definite(rng, N, dtype), sample(rng, (N, *columns), dtype)


@EVERY
@pytest.mark.parametrize(("dtype", "columns"), [("d", ()), ("D", (3,)), ("f", (1,)), ("F", ())])
def test_results_are_scipys_and_inputs_stay(xp, call, dtype, columns):
    a, b = system(dtype, columns)
    given, expected = (xp.array(a), xp.array(b)), call(scipy.linalg, a, b)
    with forced(xp):
        emulated = call(linalg, *given)
    for found in emulated, call(linalg, *given):
        assert type(found) is xp.ndarray
        assert_close(host(found), expected)
    assert (host(given[0]) == a).all() and (host(given[1]) == b).all()


@EVERY
def test_views_and_mixed_types(xp, call):
    a, b = system(complex)
    a, b = np.round(100 * a.real).astype(int), b.astype("F")
    spread = xp.asarray(np.kron(a[::-1], np.ones((1, 2), int)))[::-1, ::2]
    with forced(xp):
        found = call(linalg, spread, xp.asarray(b[::-1].copy())[::-1])
    assert_close(host(found), call(scipy.linalg, a.astype(float), b.astype(complex)))


@EVERY
def test_batches_broadcast(xp, call):
    a, b = system()
    stack, sides = np.stack([a, 2 * a + np.eye(N)])[:, None], np.stack([b, -b, 3 * b])
    found = host(call(linalg, xp.asarray(stack), xp.asarray(sides)))
    for i, j in np.ndindex(found.shape[:2]):
        assert_close(found[i, j], call(scipy.linalg, stack[i, 0], sides[j]))


@EVERY
@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
def test_tensors_and_jax_arrays(call, library, device):
    module, (a, b) = pytest.importorskip(library), system("F")
    if library == "torch":
        given = [module.asarray(x, device=device) for x in (a, b)]
    else:
        jax = pytest.importorskip("jax")
        given = jax.device_put([a, b], jax.devices(device)[0])
    with ozaki.options(method="ozaki2", device="cpu"), ozaki.record() as log:
        found = call(linalg, *given)
    assert type(found) is type(given[0]) and {(x.method, x.device) for x in log} == {("ozaki2", device)}
    assert_close(np.asarray(found.cpu() if library == "torch" else found), call(scipy.linalg, a, b))


def test_a_compiled_function_may_solve():
    torch, (a, b) = pytest.importorskip("torch"), system()
    solve = torch.compile(lambda a, b: linalg.solve(2 * a, ozaki.dtrsm(1, a, b)), backend="eager")
    with forced(np):
        found = solve(torch.asarray(a), torch.asarray(b))
    assert_close(found.numpy(), np.linalg.solve(2 * a, scipy.linalg.solve_triangular(a, b)))


@EVERY
def test_empty_and_tiny(xp, call):
    assert call(linalg, xp.ones((0, 0)), xp.ones((0, 2))).shape in ((0, 0), (0, 2))
    assert call(linalg, xp.eye(3), xp.ones((3, 0))).shape in ((3, 3), (3, 0))
    assert_close(host(call(linalg, xp.asarray([[4.0]]), [2.0])), call(scipy.linalg, np.eye(1) * 4, [2.0]))


@pytest.mark.parametrize("trans", [0, 1, 2])
def test_factors_pass_to_and_from_scipy(xp, trans):
    rng = np.random.default_rng(13)
    a, b = sample(rng, (N, N), complex), sample(rng, (N, 2), complex)
    expected = scipy.linalg.lu_solve(theirs := scipy.linalg.lu_factor(a), b, trans)
    with forced(xp):
        lu, pivots = linalg.lu_factor(xp.asarray(a))
        assert_close(host(linalg.lu_solve(theirs, xp.asarray(b), trans)), expected)
    assert type(pivots) is xp.ndarray and pivots.dtype == np.int32
    assert_close(scipy.linalg.lu_solve((host(lu), host(pivots)), b, trans), expected)


@pytest.mark.parametrize("order", "FC")
def test_overwriting_is_in_place(xp, order):
    a, b = system(complex)
    calls = [
        (a, lambda m, x: m.cholesky(x, overwrite_a=True)),
        (a, lambda m, x: m.lu_factor(x, overwrite_a=True)[0]),
        (a, lambda m, x: m.inv(x, overwrite_a=True)),
        (b, lambda m, x: m.solve(a, x, overwrite_b=True)),
        (b, lambda m, x: m.solve_triangular(a, x, 2, overwrite_b=True)),
    ]
    for values, call in calls:
        given = xp.array(values, order=order)
        with forced(xp):
            assert call(linalg, given) is given
        assert_close(host(given), call(scipy.linalg, values.copy()))


def test_what_cannot_be_overwritten_is_not():
    a, _ = system()
    kept, frozen = a.copy(), a.copy(order="F")
    frozen.flags.writeable = False
    with forced(np):
        assert_close(linalg.solve(a, a, overwrite_a=True, overwrite_b=True), np.eye(N))
        assert_close(linalg.cholesky(frozen, overwrite_a=True), scipy.linalg.cholesky(kept))
    assert (a == kept).all() and (frozen == kept).all()


def test_factoring_in_place_takes_no_copy():
    a = np.asfortranarray(np.eye(1500) + 1e-3)
    tracemalloc.start()
    linalg.lu_factor(linalg.cholesky(a, True, True, False, device="cpu"), True, False, device="cpu")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < a.nbytes / 20


STRUCTURES = {
    "sym": lambda a: np.triu(a) + np.triu(a, 1).T,
    "her": lambda a: np.triu(a, 1) + np.triu(a, 1).conj().T + np.diag(a.diagonal().real),
    "upper triangular": np.triu,
    "lower triangular": np.tril,
    "diagonal": lambda a: np.diag(a.diagonal()),
    "tridiagonal": lambda a: np.triu(np.tril(a, 1), -1),
    "banded": lambda a: a,
}


@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize("transposed", [False, True])
def test_a_structure_says_what_is_read(xp, structure, transposed):
    a, b = dominant(np.random.default_rng(14), N, complex), system(complex)[1]
    meant, given = STRUCTURES[structure](a), xp.array(a)
    found = linalg.solve(given, xp.asarray(b), assume_a=structure, transposed=transposed, refine=transposed)
    assert_close(host(found), np.linalg.solve(meant.T if transposed else meant, b))
    assert_close(
        host(linalg.inv(xp.array(a.T), assume_a="her", lower=True)).T, np.linalg.inv(STRUCTURES["her"](a))
    )
    assert (host(given) == a).all()


@EVERY
def test_bad_input_is_refused(xp, call):
    a, b = system()
    with pytest.raises(ValueError, match="infs or NaNs"):
        call(linalg, xp.asarray(np.where(np.eye(N, k=3), np.inf, a)), xp.asarray(b))
    if call is not CALLS["lu_factor"]:
        with pytest.raises(ValueError, match="square"):
            call(linalg, xp.asarray(a[:, 1:]), xp.asarray(b))
    if call(linalg, a, b).shape == b.shape:
        with pytest.raises(ValueError, match="incompatible"):
            call(linalg, xp.asarray(a), xp.asarray(b[1:]))
        with pytest.raises(ValueError, match="infs or NaNs"):
            call(linalg, xp.asarray(a), xp.asarray(b * np.nan))
    with pytest.raises(ValueError, match="masked"):
        call(linalg, np.ma.masked_less(a, 0), b)


@pytest.mark.parametrize("pivots", [[1, 2, 3], [0, -1, 2], [0, 1], [0.0, 1.0, 2.0]])
def test_bad_pivots_are_refused(xp, pivots):
    with pytest.raises(ValueError, match="piv"):
        linalg.lu_solve((xp.eye(3), xp.asarray(pivots)), xp.ones(3))


@pytest.mark.parametrize("method", ["auto", "ozaki2"])
def test_singular_matrices(xp, method):
    a, b = map(xp.asarray, system())
    a[17] = a[:, 17] = 0
    with ozaki.options(method=method, device="cpu"):
        with pytest.raises(linalg.LinAlgError, match="18-th leading minor"):
            linalg.cholesky(a)
        with pytest.raises(linalg.LinAlgError, match="diagonal 17"):
            linalg.solve_triangular(a, b)
        for call in CALLS["solve"], CALLS["inv"]:
            with pytest.raises(linalg.LinAlgError, match="ingular"):
                call(linalg, a, b)
        with pytest.warns(linalg.LinAlgWarning, match="number 18 is exactly zero"):
            linalg.lu_factor(a)


@pytest.mark.parametrize("name", ["solve", "solve pos", "inv"])
def test_the_warning_of_ill_conditioning_starts_at_the_last_bit(xp, name):
    a, b = system()
    scale = np.where(np.arange(N) == 5, 1e-5, 1)
    with warnings.catch_warnings(action="error"), forced(xp):
        CALLS[name](linalg, xp.asarray(a * np.outer(scale, scale)), xp.asarray(b))
    with pytest.warns(linalg.LinAlgWarning, match="rcond") as caught, forced(xp):
        CALLS[name](linalg, xp.asarray(a * np.outer(scale, scale) ** 2), xp.asarray(b))
    assert caught[0].filename == __file__


def test_the_warning_comes_where_scipys_does(xp):
    a = xp.asarray([[1, 1e-17], [2e-17, 1.5e-16]])
    with pytest.warns(linalg.LinAlgWarning):
        linalg.solve(a, a[0], assume_a="gen")


@pytest.mark.parametrize("kind", ["lower", "upper"])
@pytest.mark.parametrize("order", "CF")
def test_a_triangle_is_noticed(xp, kind, order):
    a = xp.asarray(scipy.linalg.pascal(N, kind).astype(float), order=order)
    with forced(xp):
        assert (linalg.solve(a, a.sum(axis=1)) == 1).all()
        assert (linalg.solve(a, a.sum(axis=0), transposed=True) == 1).all()
        assert (host(linalg.inv(a)) == scipy.linalg.invpascal(N, kind)).all()
        a[(0, -1) if kind == "lower" else (-1, 0)] = 1e-3
        assert abs(a @ linalg.solve(a, a[:, -1] + a[:, 0]) - a[:, -1] - a[:, 0]).max() < 1e-6


@pytest.mark.parametrize("structure", ["pos", "her", "sym"])
def test_an_inverse_keeps_the_symmetry(xp, structure):
    x = linalg.inv(xp.asarray(definite(np.random.default_rng(5), N, complex)), assume_a=structure)
    assert (x == (x.T if structure == "sym" else x.T.conj())).all()


@pytest.mark.parametrize("dtype", [float, complex])
def test_row_major_arrays_are_overwritten_natively_too(xp, dtype):
    rng = np.random.default_rng(6)
    a, b = dominant(rng, N, dtype), sample(rng, (N, 3), dtype)
    inverse, solution = xp.array(a, order="C"), xp.array(b, order="C")
    linalg.solve(inverse, solution, overwrite_b=True)
    linalg.inv(inverse, overwrite_a=True)
    assert_close(host(solution), scipy.linalg.solve(a, b))
    assert_close(host(inverse), scipy.linalg.inv(a))


def test_a_batch_of_factors_has_a_flag_for_each():
    factors, b = np.stack([[[2.0, 9], [0, 1]]] * 2), np.array([4.0, 1])
    assert (linalg.cho_solve((factors, np.array([True, True])), b) == 1).all()
    with pytest.raises(ValueError, match="all lower or all upper"):
        linalg.cho_solve((factors, np.array([True, False])), b)


@pytest.mark.parametrize("letter", "sdcz")
def test_trsm_has_scipys_conventions(xp, letter):
    ours, theirs = (getattr(module, f"{letter}trsm") for module in (ozaki, scipy.linalg.blas))
    a, b = system("fdFD"["sdcz".index(letter)])
    given, expected = xp.asarray(triangle_only(a, True, True)), theirs(3, a, b.T, 1, 1, 2, 1)
    for order, overwrite in ("F", 1), ("F", 0), ("C", 1):
        with forced(xp):
            found = ours(3, given, x := xp.array(b.T, order=order), 1, 1, 2, 1, overwrite)
        assert (found is x) == (order == "F" and overwrite) and found.flags.f_contiguous
        assert found is x or (host(x) == b.T).all()
        assert_close(host(found), expected)
    with pytest.raises(ValueError, match="incompatible"):
        ours(1, given, xp.asarray(b), side=1)
    with pytest.raises(ValueError, match="trans_a"):
        ours(1, given, xp.asarray(b), trans_a=3)


def test_a_real_trsm_warns_of_an_imaginary_part(xp):
    a, b = system(complex)
    with pytest.warns(np.exceptions.ComplexWarning):
        found = ozaki.dtrsm(1, xp.asarray(a), xp.asarray(b))
    assert_close(host(found), scipy.linalg.solve_triangular(a.real, b.real))
    with pytest.warns(np.exceptions.ComplexWarning):
        ozaki.dtrsm(1, xp.asarray(a), xp.asarray(b[:, :0]))
