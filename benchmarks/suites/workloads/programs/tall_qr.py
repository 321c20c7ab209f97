"""An orthonormal basis for 4096 real vectors of length 32768."""

import torch
from workload import Array, Workload, relative_error, worst

ROWS, COLUMNS = 32768, 4096


def build(shrink: int) -> Workload:
    columns = max(2, COLUMNS // shrink)
    a = torch.randn(ROWS // COLUMNS * columns, columns)

    def residual(result: tuple[Array, Array]) -> float:
        q, r = result
        probe = torch.randn(columns)
        return worst(relative_error(q @ (r @ probe), a @ probe), relative_error(q.T @ (q @ probe), probe))

    return Workload(lambda: torch.linalg.qr(a), residual, lambda result: result[1][-8:, -1].abs())
