import pytest

from ozaki.cuda import availability


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def pretend(monkeypatch):
    """Gives a function that changes fields of the `Card` that describes the GPU."""
    card = availability.card

    def change(**changes):
        monkeypatch.delenv("OZAKI_PROFILE", raising=False)  # A profile would choose the multiply stage.
        monkeypatch.setattr(availability, "card", lambda number: card(number)._replace(**changes))

    return change


@pytest.fixture(params=["own", "multiply_ampere", "cublas"])
def any_gemm(request, pretend):
    """Runs a test with the card's own multiply stage, and with the two that serve every card."""
    if request.param != "own":
        pretend(gemm=request.param)
