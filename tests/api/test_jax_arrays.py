import numpy as np
import pytest
from api_helpers import assert_equal, emulated, integers
from transformed_calls import jax_doubles

import ozaki

jax = pytest.importorskip("jax")


@pytest.fixture
def put(device):
    try:
        place = jax.devices(device)[0]
    except RuntimeError:
        pytest.skip("needs JAX built for CUDA")
    with jax_doubles():
        yield lambda array: jax.device_put(array, place)


def test_every_function_returns_a_jax_array_on_the_operands_device(put, device):
    left, right = integers(0, (4, 3), "complex128"), integers(1, (3, 5))
    a, b = put(left), put(right)
    with emulated(device, 7):
        results = [
            ozaki.matmul(a, b),
            ozaki.matmul(left, b),
            ozaki.matmul(ozaki.prepare(a, "left"), right),
            ozaki.zgemm(1, a, b),
            ozaki.dot(a, b),
            ozaki.transpose(ozaki.einsum("ij,jk->ki", a, b)),
            *ozaki.grouped_matmul([a], [b]),
        ]
    for result in results:
        assert isinstance(result, jax.Array) and result.devices() == a.devices()
        assert_equal(result + 0, left @ right)
    assert_equal(ozaki.einsum("ij->ji", b), right.T)
    assert_equal(ozaki.dot(b[0], b[0]), right[0] @ right[0])


def test_operands_are_not_copied(put, addresses_seen):
    a = put(integers(0, (4, 4)))
    ozaki.matmul(a, a, method="ozaki2")
    assert addresses_seen[0]["a"] == a.unsafe_buffer_pointer()


def test_arrays_stay_immutable(put):
    c = put(np.ones((2, 1)))
    assert_equal(ozaki.dgemm(1, np.eye(2), c, 1, c, overwrite_c=1), np.full((2, 1), 2.0))
    with pytest.raises(ValueError, match="immutable"):
        ozaki.matmul(np.eye(2), c, c)
    assert_equal(c, np.ones((2, 1)))


def test_other_types_get_jaxs_result():
    a = jax.numpy.asarray(integers(0, (3, 3)), "bfloat16")
    for result in (ozaki.matmul(a, a), ozaki.einsum("ij,jk", a, a), ozaki.tensordot(a, a, 1)):
        assert result.dtype == a.dtype and (result == a @ a).all()


def test_what_jax_cannot_do_is_named():
    a = jax.device_put(np.ones((2, 2), "float32"), jax.devices("cpu")[0])
    with pytest.raises(TypeError, match=r"outside jax\.jit"):
        jax.jit(lambda x: ozaki.sgemm(1, x, x))(a)
    with pytest.raises(TypeError, match="jax_enable_x64"):
        ozaki.dgemm(1, a, a)
    with pytest.raises(TypeError, match="jax_enable_x64"):
        jax.jit(lambda x: ozaki.matmul(x, np.eye(2)))(a)
