"""A plane wave scattered by a sphere of 16,000 boundary elements: one complex solve."""

import math

import torch
from workload import Workload, relative_error

ELEMENTS, WAVENUMBER = 16000, 20.0


def build(shrink: int) -> Workload:
    count = max(4, ELEMENTS // shrink)
    index = torch.arange(count) + 0.5
    z, longitude = 1 - 2 * index / count, math.pi * (1 + math.sqrt(5)) * index
    x, y = (1 - z**2).sqrt() * longitude.cos(), (1 - z**2).sqrt() * longitude.sin()
    distance = sum((axis[:, None] - axis) ** 2 for axis in (x, y, z)) ** 0.5
    area = 4 * math.pi / count
    single_layer = torch.polar(area / (4 * math.pi * distance), WAVENUMBER * distance)
    # An element acts on itself as a disc of the same area does.
    single_layer.diagonal().fill_(math.sqrt(area / math.pi) / 2 + 1j * WAVENUMBER * area / (4 * math.pi))
    incident = torch.polar(torch.ones(count), WAVENUMBER * z)

    return Workload(
        lambda: torch.linalg.solve(single_layer, -incident),
        lambda density: relative_error(single_layer @ density, -incident),
        lambda density: torch.view_as_real(density[:8]),
    )
