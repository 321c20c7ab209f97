"""Programs that `torch.export` saves, loaded in a process that has made no call of ours."""

import subprocess
import sys
from pathlib import Path

import pytest
from api_helpers import integers

import ozaki

torch = pytest.importorskip("torch")

# Release 0.2.0 wrote this with PyTorch 2.13, from a module whose forward(a, b, z) returns
#     matmul(a, b, method="ozaki2"),
#     einsum("ij,jk->ki", a, b, alpha=2, accuracy="exact", workspace=2**24, device="cpu"),
#     einsum("ij,jk", z, b, alpha=1 - 2j, method="ozaki1", accuracy=40, max_bits=60, fallback="raise",
#            profile="A100").
# Never write it again: it stands for the programs that users have saved.
SAVED_BY_0_2_0 = Path(__file__).parent / "exported" / "products-0.2.0.pt2"

RUN_SAVED_BY_0_2_0 = """
import sys
import torch
import ozaki.torch

program = torch.export.load(sys.argv[1]).module()
a = torch.tensor([[1.0, 2, 3], [-4, 5, 6]], dtype=torch.float64, requires_grad=True)
b = torch.arange(1.0, 13, dtype=torch.float64).reshape(3, 4).requires_grad_()
z = (a.detach() * (2 + 1j)).requires_grad_()


def with_gradients(results):
    return results, torch.autograd.grad(results, (a, b, z), [torch.ones_like(x) for x in results])


with ozaki.options(accuracy=8, method="native"), ozaki.record() as log:  # the saved options win
    found = with_gradients(program(a, b, z))
expected = with_gradients((a @ b, 2 * (a @ b).T, (1 - 2j) * z @ b.to(z.dtype)))
torch.testing.assert_close(found, expected, rtol=0, atol=0)
made = [(report.method, report.accuracy) for report in log]
assert made[0] == ("ozaki2", "entrywise") and made[1][1] == "exact" and made[2] == ("ozaki1", 40), made
assert len(made) == 9 and all(report.int8_gemms for report in log), made
assert sorted(str(accuracy) for _, accuracy in made) == ["40"] * 3 + ["entrywise"] * 3 + ["exact"] * 3, made
"""

RUN_SAVED_NOW = """
import sys
import ozaki
assert "torch" not in sys.modules
import ozaki.torch
import torch

program = torch.export.load(sys.argv[1]).module()
x = torch.tensor([[1.0, 2], [3, -4], [5, 6]], dtype=torch.float64)
with ozaki.record() as log:
    result = program(x)
assert [(report.method, report.shape) for report in log] == [("ozaki2", (3, 4, 2))], log
assert result.equal((x @ program.weight + 1).relu())
"""


def run(program, saved):
    done = subprocess.run([sys.executable, "-c", program, saved], capture_output=True, text=True)
    assert not done.returncode, done.stderr


@pytest.mark.skipif(torch.__version__ < (2, 9), reason="PyTorch before 2.9 cannot read what 2.13 saved")
def test_a_program_saved_by_release_0_2_0_loads_is_emulated_and_has_gradients():
    run(RUN_SAVED_BY_0_2_0, SAVED_BY_0_2_0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_program_saved_now_loads_in_a_new_process_and_takes_other_sizes(tmp_path):
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.tensor(integers(0, (2, 4))))

        def forward(self, x):
            return ozaki.matmul(x, self.weight, bias=1, activation="relu", method="ozaki2")

    example, rows = torch.tensor(integers(1, (5, 2))), torch.export.Dim("rows")
    exported = torch.export.export(Layer(), (example,), dynamic_shapes=[{0: rows}])
    torch.export.save(exported, saved := tmp_path / "layer.pt2")
    run(RUN_SAVED_NOW, saved)
