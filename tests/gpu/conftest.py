import pytest


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture(params=["own", "multiply_ampere"])
def any_gemm(request, monkeypatch):
    """Runs a test with the card's own INT8 kernel, and with the one that serves every card."""
    from ozaki.cuda import device

    if request.param != "own":
        monkeypatch.setattr(device.current(), "gemm", request.param)
