"""The command line of the validation suite."""

from __future__ import annotations

import argparse
import json
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from validation import cublas, cublas_folder, plans, solvers
from validation.decompositions import trials as decompositions
from validation.device import Device, NoGpuError, cpu, gpu
from validation.output import MALFORMED, Row, write_json
from validation.own_data import BadInputError, own_trial
from validation.run import AnyTrial, run
from validation.tables import broken_promises, markdown


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m validation",
        description="Checks ozaki's promises against mpmath, beside native FP64 and cuBLAS's emulation. "
        "The exit status is 1 if a promise is broken.",
    )
    add = parser.add_argument
    add(
        "matrices",
        nargs="*",
        type=Path,
        metavar="A B",
        help="your own pair, in place of the families: .npy, .npz, .mtx, .mtx.gz, .mat or text files",
    )
    add("--full", action="store_true", help="larger matrices and samples; needs a GPU")
    add("--device", choices=("auto", "cuda", "cpu"), default="auto", help="default: the GPU if there is one")
    add("--only", action="append", default=[], metavar="SUBSTRING", help="trials so named; may be repeated")
    add("--seed", type=int, default=0, help="draws other matrices from the families")
    add(
        "--processes",
        type=int,
        default=min(os.cpu_count() or 1, 16),
        metavar="N",
        help="default: %(default)s",
    )
    add("--out", type=Path, default=Path("build/validation"), metavar="FOLDER", help="default: %(default)s")
    add("--load", type=Path, metavar="FILE", help="print and draw a saved results.json instead")
    cublas_folder.add_option(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser()
    arguments = parser.parse_args(argv)
    try:
        results = _load(arguments.load) if arguments.load else _validate(arguments)
        text = markdown(results)
        print(text, flush=True)
        arguments.out.mkdir(parents=True, exist_ok=True)
        (arguments.out / "results.md").write_text(text, encoding="utf-8")
    except NoGpuError as error:
        parser.exit(2, f"{parser.prog}: this run needs a CUDA GPU: {error}\n")
    except MemoryError as error:
        what = " times ".join(map(str, arguments.matrices)) or "this run"
        parser.exit(2, f"{parser.prog}: {what} does not fit in memory: {error}\n")
    except (BadInputError, OSError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    from validation.plots import draw_all  # slow to import

    draw_all(results, arguments.out)
    print(f"The results and plots are in {arguments.out}", file=sys.stderr)
    return int(bool(broken_promises(results["trials"])))


def _validate(arguments: argparse.Namespace) -> Row:
    if arguments.processes < 1 or arguments.seed < 0:
        raise BadInputError("--processes must be positive, and --seed not negative")
    device = _choose_device(arguments)
    trials = _choose_trials(arguments, device)
    name = f"{device.name}, cuBLAS {cublas.version()}" if device.is_gpu else device.name
    results: Row = {"device": name, "on_gpu": device.is_gpu, "seed": arguments.seed, "trials": []}
    arguments.out.mkdir(parents=True, exist_ok=True)
    print(f"Trials to run on {device.name}: {len(trials)}", file=sys.stderr, flush=True)
    start = time.perf_counter()
    try:
        for done, record in enumerate(run(trials, device, arguments.processes), 1):
            results["trials"].append(record)
            news = broken_promises([record])
            progress = f"[{done}/{len(trials)}, {time.perf_counter() - start:.0f} s] {record['name']}"
            print(progress, *(f"  BROKEN {line}" for line in news), sep="\n", file=sys.stderr, flush=True)
    finally:
        write_json(arguments.out / "results.json", results)
    return results


def _choose_device(arguments: argparse.Namespace) -> Device:
    if arguments.device == "cpu":
        if arguments.full:
            raise BadInputError("--full needs a GPU, so it cannot go with --device cpu")
        return cpu()
    try:
        return gpu()
    except NoGpuError:
        if arguments.full or arguments.device == "cuda":
            raise
        return cpu()


def _choose_trials(arguments: argparse.Namespace, device: Device) -> Sequence[AnyTrial]:
    if arguments.matrices:
        if len(arguments.matrices) != 2:
            raise BadInputError(f"give two files, A and B, not {len(arguments.matrices)}")
        return [own_trial(arguments.matrices[0], arguments.matrices[1], device)]
    plan = plans.FULL if arguments.full else plans.QUICK_ON_GPU if device.is_gpu else plans.QUICK
    trials: list[AnyTrial] = list(plans.trials(plan, device, arguments.seed))
    trials += solvers.trials(plan.families.m, arguments.seed)
    trials += decompositions.trials(plan.decomposition_order, arguments.seed)
    if arguments.only:
        trials = [trial for trial in trials if any(text in trial.name for text in arguments.only)]
    if not trials:
        raise BadInputError(f"no trial has {' or '.join(map(repr, arguments.only))} in its name")
    return trials


def _load(path: Path) -> Row:
    from validation.plots import figures  # slow to import

    try:
        saved = json.loads(path.read_bytes())
        results = {key: saved[key] for key in ("device", "on_gpu", "trials")}
        # Only laying them out shows that nothing is missing.
        markdown(results)
        list(figures(results))
    except MALFORMED:
        raise BadInputError(f"{path} is not a results.json of this suite") from None
    return results
