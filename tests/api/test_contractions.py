import itertools
import tracemalloc

import numpy as np
import opt_einsum
import pytest
from api_helpers import assert_close, assert_equal, emulated, host, integers, normal

import ozaki

SIZES = dict(zip("ijklmnpabcdAB", [2, 3, 4, 5, 3, 2, 5, 4, 3, 2, 5, 2, 3], strict=True))

# These vary the summed axis of the matrix and of the tensor, and the order of the output: 2 × 3 × 6 cases.
SINGLE_INDEX = [
    f"{matrix},{tensor}->{''.join(output)}"
    for matrix in ("mk", "km")
    for tensor in ("knp", "nkp", "npk")
    for output in itertools.permutations("mnp")
]


def operands_of(subscripts, make=integers, dtype="float64"):
    terms = subscripts.replace(" ", "").split("->")[0].split(",")
    return [make(seed, tuple(SIZES[x] for x in term), dtype) for seed, term in enumerate(terms)]


@pytest.mark.parametrize("subscripts", SINGLE_INDEX)
def test_every_contraction_of_a_matrix_with_a_three_index_tensor(subscripts, device, xp):
    a, b = operands_of(subscripts, normal)
    with emulated(device):
        result = ozaki.einsum(subscripts, xp.asarray(a), xp.asarray(b))
    assert isinstance(result, xp.ndarray) and result.flags.c_contiguous
    assert_close(result, np.einsum(subscripts, a, b))


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize(
    "subscripts",
    [
        "ijcd,abcd->ijab",
        "ijcd,acbd->ijab",
        "bij,jbk->kbi",
        "kj,ji",
        "aB,BA",
        " i j , j k -> k i ",
        "i,i",
        "ij,ij->",
        "ij,ij->i",
        "ij,ji->ij",
        "ia,jb->ijab",
        ",ij->ji",
        ",",
        "ii,ij->j",
        "jiji,jk->ik",
        "iii,i->i",
        "ijk,kl->l",
        "ij,kl->",
    ],
)
def test_two_operand_patterns(subscripts, dtype, device, xp):
    operands = operands_of(subscripts, dtype=dtype)
    expected = np.einsum(subscripts, *operands)
    with emulated(device):
        result = ozaki.einsum(subscripts, *map(xp.asarray, operands))
    assert type(result) is (type(expected) if xp is np else xp.ndarray)
    assert_equal(result, expected)
    assert_equal(ozaki.einsum(subscripts, *map(xp.asarray, operands)), expected)


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("i...j,j...->...i", [(2, 3, 4), (4, 5, 1)]),
        ("...,...", [(3, 1), (4,)]),
        ("ij,jk->...ik", [(2, 3), (3, 4)]),
        ("ij,jk->ik", [(2, 1), (3, 4)]),
        ("bij,bjk->bik", [(1, 2, 3), (5, 3, 4)]),
        ("ii,ij->ij", [(1, 1), (3, 4)]),
        ("ijk,kl->l", [(1, 1, 3), (3, 1)]),
        ("ij,jk->ik", [(2, 0), (0, 3)]),
        ("ij,jk->ik", [(2, 1), (0, 3)]),
        ("ij,jk,kl->il", [(0, 2), (2, 3), (3, 2)]),
    ],
    ids=str,
)
def test_ellipses_broadcasting_and_empty_axes(subscripts, shapes, xp):
    operands = [integers(seed, shape) for seed, shape in enumerate(shapes)]
    result = ozaki.einsum(subscripts, *map(xp.asarray, operands), method="ozaki2", fallback="raise")
    assert_equal(result, np.einsum(subscripts, *operands))


@pytest.mark.parametrize("options", [{}, {"method": "ozaki2"}, {"accuracy": "exact"}], ids=str)
def test_random_patterns_agree_with_numpy(options):
    rng = np.random.default_rng(7)
    for _ in range(100):
        terms = ["".join(rng.choice(list("ijkmn"), rng.integers(4))) for _ in range(rng.integers(1, 5))]
        letters = sorted(set("".join(terms)))
        output = "".join(rng.permutation(letters)[: rng.integers(len(letters) + 1)])
        operands = []
        for term in terms:
            sizes = {x: SIZES[x] if rng.random() < 0.85 else 1 for x in term}
            dtype = rng.choice(["float64", "float64", "complex128", "float32"]) if operands else "float64"
            operands.append(integers(rng.integers(99), tuple(sizes[x] for x in term), dtype))
        subscripts = f"{','.join(terms)}->{output}"
        assert_equal(ozaki.einsum(subscripts, *operands, **options), np.einsum(subscripts, *operands))


@pytest.mark.parametrize("output", [[], [[..., 30, 0]]], ids=["implicit", "explicit"])
def test_interleaved_form(output):
    arguments = [integers(0, (2, 3, 4)), [..., 30, 1], integers(1, (4, 5)), (1, np.int64(0)), *output]
    with emulated("cpu"):
        assert_equal(ozaki.einsum(*arguments), np.einsum(*arguments))


@pytest.mark.parametrize("subscripts", ["ij->ji", "ii", "ii->i", "ijk->j", "iji", "ij->"])
def test_one_operand(subscripts, xp):
    (a,) = operands_of(subscripts)
    expected = np.einsum(subscripts, a)
    assert_equal(ozaki.einsum(subscripts, xp.asarray(a)), expected)
    out = xp.ones(expected.shape)
    assert ozaki.einsum(subscripts, xp.asarray(a), out=out, alpha=2, beta=3) is out
    assert_equal(out, 2 * expected + 3)


@pytest.mark.parametrize(
    ("subscripts", "others", "expected"),
    [("ij->i", [], [1.0]), ("ij,k->ik", [[3.0, 5.0]], [[3.0, 5.0]]), ("ij,k->", [[3.0, 5.0]], 8.0)],
)
def test_exact_rounds_once_when_an_index_is_summed_in_one_operand(subscripts, others, expected, device, xp):
    with emulated(device, accuracy="exact"):
        result = ozaki.einsum(subscripts, xp.asarray([[1e16, 1, -1e16]]), *map(xp.asarray, others))
    assert_equal(result, np.array(expected))


def test_exact_rounds_an_elementwise_residual_once(xp):
    x, out = xp.asarray([1 + 2.0**-30]), xp.asarray([1 + 2.0**-29])
    ozaki.einsum("i,i->i", x, x, out=out, beta=-1, accuracy="exact")
    assert_equal(out, np.array([2.0**-60]))


@pytest.mark.parametrize(
    ("optimize", "first"),
    [
        (True, (30, 2, 20)),
        ("greedy", (40, 20, 30)),  # This order frees the most memory, though it costs more.
        (("optimal", 10**6), (30, 2, 20)),
        (["einsum_path", (1, 2), (0, 1)], (30, 2, 20)),
        ([(0, 2), (0, 1)], (40 * 30, 20 * 2, 1)),
        ([(0, 1, 2)], (40, 20, 30)),
        (False, (40, 20, 30)),
    ],
    ids=str,
)
def test_optimize_chooses_the_order(optimize, first, device, xp):
    a, b, c = integers(0, (40, 30)), integers(1, (30, 20)), integers(2, (20, 2))
    with emulated(device, 2) as log:
        assert_equal(ozaki.einsum("ij,jk,kl->il", *map(xp.asarray, (a, b, c)), optimize=optimize), a @ b @ c)
    assert log[0].shape == first


def test_intermediates_have_the_precision_of_the_result():
    a, c = np.full((1, 1), 1 + 2.0**-20, "float32"), np.ones((1, 2))
    result = ozaki.einsum("ij,jk,kl", a, a, c, optimize=False)
    assert_equal(result, np.full((1, 2), (1 + 2.0**-20) ** 2))


def test_slices_in_and_out_with_alpha_and_beta(device, xp):
    t, v, r = normal(0, (4, 6, 9, 8)), normal(1, (8, 10, 7, 8)), normal(2, (7, 5, 8, 6))

    def views(t, v, r):
        return t[1:, ::2, 2:7, ::-1], v[::2, 5:, 1:5], r[:4, 1:4, ::2, 3:].transpose(1, 3, 2, 0)

    whole = xp.array(r)
    a, b, out = views(xp.asarray(t), xp.asarray(v), whole)
    with emulated(device) as log:
        assert ozaki.einsum("ijcd,acbd->ijab", a, b, out=out, alpha=0.5, beta=-2) is out
    a, b, out = views(t, v, r)
    out[...] = 0.5 * np.einsum("ijcd,acbd->ijab", a, b) - 2 * out
    assert_close(whole, r)
    assert log[0].shape == (9, 16, 40)


def test_layout_does_not_change_the_bits(device, xp):
    a, b = map(xp.asarray, operands_of("ijcd,adbc", normal))
    with emulated(device, 2):
        plain = ozaki.einsum("ijcd,adbc->iajb", a, b)
        fortran = ozaki.einsum("ijcd,adbc->iajb", xp.asfortranarray(a), xp.asfortranarray(b))
    assert_equal(fortran, host(plain))


def test_the_product_routine_gets_views_not_copies(addresses_seen):
    a, b, out = np.ones((20, 20, 20, 20))[::2], np.ones((20, 20, 20, 20)).T, np.ones((20, 10, 20, 20))
    tracemalloc.start()
    ozaki.einsum("ijcd,acbd->aibj", a, b, out=out, beta=1)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert list(addresses_seen[0].values()) == [x.ctypes.data for x in (a, b, out)]
    assert peak < a.nbytes / 4


@pytest.mark.parametrize("subscripts", ["ij,jk->ik", "ij,ij->ji", "ij->ji"])
@pytest.mark.parametrize("method", ["auto", "ozaki2"])
def test_zero_factors_and_overlap(subscripts, method, xp):
    a, count = integers(0, (3, 3)), subscripts.count(",") + 1
    expected = np.einsum(subscripts, *[a] * count)
    x, nan = xp.array(a), xp.full((3, 3), np.nan)
    with ozaki.options(method=method):
        assert_equal(ozaki.einsum(subscripts, *[x] * count, out=nan.copy()), expected)
        assert_equal(ozaki.einsum(subscripts, *[nan] * count, out=x.copy(), alpha=0, beta=2), 2 * a)
        assert_equal(ozaki.einsum(subscripts, *[x] * count, out=x, beta=1), expected + a)
        x = xp.array(a)
        assert_equal(ozaki.einsum(subscripts, *[x] * count, out=x), expected)


def test_complex_factors_and_a_wider_out_promote(device, xp):
    a = integers(0, (3, 3))
    x = xp.asarray(a)
    with emulated(device, 3):
        assert_equal(ozaki.einsum("ij,jk", x, x, alpha=2j), 2j * (a @ a))
        assert_equal(ozaki.einsum("ij,jk", x, x, out=xp.full((3, 3), 1j), beta=1), a @ a + 1j)
        single = xp.full(1, 1 + 2.0**-20, "float32")
        assert_equal(ozaki.einsum("i,i", single, single, out=xp.zeros(())), np.array((1 + 2.0**-20) ** 2))


def test_integers_get_their_librarys_result(xp):
    a = integers(0, (3, 3), "int64") + 2**28
    x = xp.asarray(a)
    with ozaki.record() as log:
        assert_equal(ozaki.einsum("ij,jk", x, x, out=xp.ones((3, 3), int), alpha=2, beta=1), 2 * a @ a + 1)
        assert_equal(ozaki.tensordot(x, x, 1), a @ a)
        assert_equal(ozaki.dot(x, x[0]), a @ a[0])
    assert [report.shape for report in log] == [(3, 3, 3), (3, 3, 3), (3, 1, 3)]
    assert {report.method for report in log} == {"native"}


@pytest.mark.parametrize(
    ("subscripts", "keywords", "error", "message"),
    [
        ("ij,ij->ij", {}, ValueError, r"\(2, 3\) and \(3, 2\): 'i' has sizes 2 and 3"),
        ("ij->ij", {}, ValueError, "names 1 operands, but 2"),
        ("ijk,jk->ik", {}, ValueError, r"'ijk' .* shape \(2, 3\)"),
        ("i,jk->ik", {}, ValueError, r"'i' .* shape \(2, 3\)"),
        ("i.j,jk->ik", {}, ValueError, "letters with at most one"),
        ("ij,jk->iz", {}, ValueError, "'z' did not appear in the input"),
        ("ij,jk->ii", {}, ValueError, "'i' appeared more than once"),
        ("ii,jk->ik", {}, ValueError, "no diagonal over 'i'"),
        ("ij,jk->ij", {}, ValueError, r"out has shape \(2, 2\).*\(2, 3\)"),
        ("ij,jk", {"alpha": 1j}, TypeError, "complex128 result to out's float64"),
        ("ij,jk", {"out": np.zeros((2, 2), "float32")}, TypeError, "float64 result to out's float32"),
        ("ij,jk", {"out": None, "beta": 1}, ValueError, "needs an out"),
        ("ij,jk", {"optimize": "best"}, ValueError, "optimize must be"),
        ("ij,jk", {"optimize": [(0, 2)]}, ValueError, r"step \(0, 2\)"),
        ("ij,jk", {"optimize": [(0,)]}, ValueError, "does not contract all"),
    ],
)
def test_a_bad_einsum_names_its_cause_and_leaves_out_alone(subscripts, keywords, error, message):
    out = np.zeros((2, 2))
    with pytest.raises(error, match=message):
        ozaki.einsum(subscripts, np.ones((2, 3)), np.ones((3, 2)), **{"out": out} | keywords)
    assert not out.any()


@pytest.mark.parametrize(
    "axes",
    [0, 1, 2, np.int64(1), (0, 2), ([2, 0], [0, 2]), ([-1], [-3]), ((), ()), [[0, 1, 2], [2, 1, 0]]],
    ids=str,
)
def test_tensordot(axes, device, xp):
    a, b = integers(0, (2, 3, 3)), integers(1, (3, 3, 2))
    with emulated(device):
        result = ozaki.tensordot(xp.asarray(a), xp.asarray(b), axes)
    assert isinstance(result, xp.ndarray)
    assert_equal(result, np.tensordot(a, b, axes))


@pytest.mark.parametrize(
    "axes", [1, 3, -1, ([0, 0], [1, 1]), ([0], [0, 1]), ([5], [0]), (0, 1, 2), 1.5], ids=str
)
def test_tensordot_refuses_axes_that_do_not_match(axes):
    with pytest.raises(ValueError, match="axes"):
        ozaki.tensordot(np.ones((2, 1)), np.ones((3, 2)), axes)


@pytest.mark.parametrize(
    ("left", "right"),
    [((4,), (4,)), ((3, 4), (4,)), ((4,), (2, 4, 3)), ((2, 3, 4), (5, 4, 2)), ((), (2, 3)), ((), ())],
    ids=str,
)
def test_dot(left, right, device, xp):
    a, b = integers(0, left), integers(1, right)
    expected = np.dot(a, b)
    out = xp.empty(expected.shape)
    with emulated(device, 2):
        result = ozaki.dot(xp.asarray(a), xp.asarray(b))
        assert ozaki.dot(xp.asarray(a), xp.asarray(b), out) is out
    assert type(result) is (type(expected) if xp is np else xp.ndarray)
    assert_equal(result, expected)
    assert_equal(out, expected)


def test_dot_refuses_what_numpy_refuses():
    with pytest.raises(ValueError, match=r"\(2, 1\) and \(3, 2\)"):
        ozaki.dot(np.ones((2, 1)), np.ones((3, 2)))
    with pytest.raises(ValueError, match="float64, not complex128"):
        ozaki.dot(np.eye(2), np.eye(2), np.eye(2, dtype=complex))


@pytest.mark.parametrize("axes", [None, (1, 2, 0), [-1, 0, 1]])
def test_transpose_is_a_view(axes, xp):
    a = xp.asarray(integers(0, (2, 3, 4)))
    view = ozaki.transpose(a, axes)
    a += 1
    assert_equal(view, np.transpose(host(a), axes))


@pytest.mark.parametrize("subscripts", ["ij,jkl,lm->mki", "bij,bjk,kl->bil", "ii,ij,j->"])
def test_as_an_opt_einsum_backend(subscripts, device, xp):
    operands = operands_of(subscripts)
    with emulated(device, 2):
        result = opt_einsum.contract(subscripts, *map(xp.asarray, operands), backend="ozaki")
    assert_equal(result, np.einsum(subscripts, *operands))
