import itertools
import logging
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import ozaki

lib = pytest.importorskip("pyscf.lib")
einsum_bound_early = lib.einsum

FORCED = {"method": "ozaki2", "fallback": "raise"}


def normal(shape, dtype=float):
    real, imaginary = np.random.default_rng(shape).standard_normal((2, *shape))
    return real + 1j * imaginary if dtype is complex else real


def compare_with_emulation(compute):
    expected = compute()
    with ozaki.patch(accuracy="normwise", **FORCED), ozaki.record() as log:
        result = compute()
    assert {report.method for report in log} == {"ozaki2"}
    np.testing.assert_allclose(result, expected, rtol=0, atol=1e-12, strict=True)
    return log


@pytest.mark.parametrize(("a_type", "b_type"), list(itertools.product([float, complex], repeat=2)))
@pytest.mark.parametrize(("a_order", "b_order"), ["CC", "CF", "FC", "FF"])
def test_dot(a_type, b_type, a_order, b_order):
    a, b = normal((5, 30), a_type).copy(a_order), normal((30, 7), b_type).copy(b_order)

    def accumulate():
        c = normal((5, 7), float if a_type is b_type is float else complex)
        lib.dot(a, b, 2.0, c, -0.5)
        return c

    assert compare_with_emulation(lambda: lib.dot(a, b))[0].shape == (5, 7, 30)
    compare_with_emulation(accumulate)


@pytest.mark.parametrize(
    ("name", "dtype", "trans"),
    [("_dgemm", float, trans) for trans in ("NN", "NT", "TN", "TT")]
    + [("_zgemm", complex, trans) for trans in ("NN", "CT", "NC")],
)
def test_gemm_on_blocks_at_offsets(name, dtype, trans):
    def update_a_block():
        a, b, c = normal((24, 25), dtype), normal((26, 27), dtype), normal((9, 11), dtype)
        assert getattr(lib.numpy_helper, name)(*trans, 4, 6, 20, a, b, c, 1.5, 1, 28, 3, 13) is c
        return c

    compare_with_emulation(update_a_block)


def test_empty_products_and_integers_are_left_to_pyscf():
    integers = np.arange(6).reshape(2, 3)
    with ozaki.patch(**FORCED), ozaki.record() as log:
        np.testing.assert_array_equal(lib.dot(np.ones((2, 0)), np.ones((0, 3))), np.zeros((2, 3)))
        np.testing.assert_array_equal(lib.einsum("ij,kj->ik", integers, integers), integers @ integers.T)
    assert log == []


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ijcd,acbd->ijab", [(4, 4, 6, 6), (6, 6, 6, 6)]),  # PySCF's own transposes and GEMM
        ("ij,jk->ik", [(3, 20), (20, 4)]),  # too small for that
        ("xij,xjk->xik", [(3, 10, 20), (3, 20, 10)]),
        ("ijkl,jk->il", [(2, 24, 24, 3), (24, 24)]),
        ("...j,jk->...k", [(2, 3, 20), (20, 4)]),
        ("ij,jk,kl->il", [(3, 20), (20, 20), (20, 4)]),
    ],
)
def test_einsum_even_if_bound_before_the_patch(subscripts, shapes):
    compare_with_emulation(lambda: einsum_bound_early(subscripts, *map(normal, shapes)))


@pytest.mark.skipif(not hasattr(lib.numpy_helper, "contract"), reason="alpha and beta came with PySCF 2.12")
def test_einsum_accumulates():
    a, b = normal((3, 20)), normal((20, 4))
    compare_with_emulation(lambda: lib.einsum("ij,jk->ik", a, b, alpha=2, beta=3, out=normal((3, 4))))


def test_einsum_is_taken_from_tblis_for_the_block(monkeypatch):
    helper = lib.numpy_helper
    switch = ("FOUND_TBLIS", True) if hasattr(helper, "FOUND_TBLIS") else ("EINSUM_BACKEND", "pyscf-tblis")
    monkeypatch.setattr(helper, *switch)
    tblis = SimpleNamespace(contract=lambda *args, **kwargs: "from TBLIS")
    monkeypatch.setattr(helper, "tblis_einsum", tblis, raising=False)
    a = normal((50, 50))  # PySCF keeps smaller ones from TBLIS
    with ozaki.patch(**FORCED), ozaki.record() as log:
        lib.einsum("ij,jk->ik", a, a)
    assert [report.method for report in log] == ["ozaki2"]
    assert lib.einsum("ij,jk->ik", a, a) == "from TBLIS"


class Metres(np.ndarray):
    def __array_function__(self, function, types, args, kwargs):
        return super().__array_function__(function, types, args, kwargs).view(Metres)


@pytest.mark.parametrize(
    ("wrap", "emulated"),
    [
        (lambda x: lib.tag_array(x, tag=1), True),
        (lambda x: np.ma.array(x, mask=x > 1), True),
        (lambda x: x.view(np.matrix), True),
        (lambda x: x.view(Metres), False),
        (np.ndarray.tolist, False),
    ],
    ids=["tagged", "masked", "matrix", "with units", "list"],
)
def test_einsum_of_other_operands_gives_what_pyscf_gives(wrap, emulated):
    a, b = wrap(normal((3, 20))), normal((20, 4))
    expected = lib.einsum("...j,jk->...k", a, b)
    with ozaki.patch(**FORCED), ozaki.record() as log:
        result = lib.einsum("...j,jk->...k", a, b)
    assert type(result) is type(expected)
    assert bool(log) == emulated
    np.testing.assert_allclose(np.asarray(result), np.asarray(expected), rtol=0, atol=1e-12)


def test_dot_of_a_masked_array_reads_its_values_as_pyscf_does():
    a = normal((5, 30))
    compare_with_emulation(lambda: lib.dot(np.ma.array(a, mask=a > 1), normal((30, 7))))


def test_pyscf_is_patched_when_the_block_imports_it(python):
    done = python(
        "-c",
        """if True:
        import sys, numpy, ozaki
        a = numpy.ones((20, 20))
        with ozaki.record() as log:
            with ozaki.patch(method="ozaki2", device="cpu"):
                print("pyscf" in sys.modules, "cupy" in sys.modules)
                from pyscf import lib
                lib.dot(a, a)
            lib.dot(a, a)
        print(*[report.method for report in log], type(lib.__loader__).__name__)
        """,
    )
    assert done.stdout.split() == ["False", "False", "ozaki2", "SourceFileLoader"], done.stderr


def test_unmodified_ccsd_gives_the_same_energy(caplog):
    from pyscf import cc, gto, scf

    water = gto.M(atom="O 0 0 0.117; H 0 0.757 -0.469; H 0 -0.757 -0.469", basis="6-31g", verbose=0)
    mean_field = scf.RHF(water).run()

    def correlation_energy():
        # Without `incore_complete`, PySCF contracts the four-virtual integrals in a background thread.
        solver = cc.CCSD(mean_field, frozen=1).run()
        assert solver.converged
        return solver.e_corr

    native = correlation_energy()
    with (
        caplog.at_level(logging.DEBUG, "ozaki"),
        ozaki.patch(accuracy="normwise", **FORCED),
        ozaki.record() as log,
    ):
        emulated = correlation_energy()

    assert emulated == pytest.approx(native, rel=0, abs=1e-12)
    assert {report.method for report in log} == {"ozaki2"}
    in_background = {
        id(line.args[0])
        for line in caplog.records
        if line.name == "ozaki" and line.thread != threading.get_ident()
    }
    assert in_background
    assert in_background <= set(map(id, log))
