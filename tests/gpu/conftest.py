import pytest

from ozaki.cuda import availability


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def pretend(monkeypatch):
    """Changes what is known of the card."""
    card = availability.card
    return lambda **changes: monkeypatch.setattr(
        availability, "card", lambda number: card(number)._replace(**changes)
    )


@pytest.fixture(params=["own", "multiply_ampere"])
def any_gemm(request, pretend):
    """Runs a test with the card's own INT8 kernel, and with the one that serves every card."""
    if request.param != "own":
        pretend(gemm=request.param)
