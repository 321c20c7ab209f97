"""Runs the named programs of this folder in one process, and prints a line of JSON for each."""

import argparse
import importlib
import json
import statistics
import time
from collections.abc import Callable
from typing import Any


def start_pytorch(device: str) -> Callable[[Any], object]:
    """Sets PyTorch up, and returns a function that waits for a result."""
    import torch

    torch.set_default_device(device)
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    torch.zeros(1)  # This starts CUDA, which is no part of a program's time.
    return lambda _: device == "cuda" and torch.cuda.synchronize()


def start_jax(device: str) -> Callable[[Any], object]:
    """Sets JAX up, and returns a function that waits for a result."""
    import jax

    jax.config.update("jax_platforms", "cuda,cpu" if device == "cuda" else "cpu")
    jax.config.update("jax_enable_x64", True)
    jax.devices()
    return jax.block_until_ready


def run(name: str, device: str, shrink: int, duration: float, steps: int) -> dict[str, object]:
    wait = (start_jax if name.startswith("jax_") else start_pytorch)(device)
    program = importlib.import_module(name)
    began = time.perf_counter()
    workload = program.build(shrink)
    wait(result := workload.step())
    first_seconds = time.perf_counter() - began
    times: list[float] = []
    while len(times) < steps if steps else sum(times) <= duration:
        del result
        start = time.perf_counter()
        wait(result := workload.step())
        times.append(time.perf_counter() - start)
    residual = workload.residual(result)
    return {
        "name": name,
        "steps": len(times),
        "whole_seconds": time.perf_counter() - began,
        "first_seconds": first_seconds,
        "seconds": statistics.median(times[len(times) // 3 :]),  # The first third warms the card.
        "residual": residual,
        "tolerance": workload.tolerance,
        "answer": workload.answer(result).reshape(-1).tolist(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", metavar="name", help="a file of this folder, without .py")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--shrink", type=int, default=1, help="divide the sizes by this")
    parser.add_argument("--seconds", type=float, default=0.7, help="repeat the step for so long")
    parser.add_argument("--steps", type=json.loads, default={}, help="or so often, as JSON by name")
    arguments = parser.parse_args()
    for name in arguments.names:
        found = run(name, arguments.device, arguments.shrink, arguments.seconds, arguments.steps.get(name, 0))
        print(json.dumps(found), flush=True)


if __name__ == "__main__":
    main()
