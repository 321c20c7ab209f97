"""Silicon's static dielectric matrix, with the sum over transitions through ozaki."""

import argparse
from collections.abc import Sequence
from functools import partial

import numpy as np

import ozaki
from apps.common import command
from apps.common.command import Outcome, positive_float, positive_int, progress
from apps.common.comparison import Json, Setting, compare, emulated_share, format_table
from apps.common.device import Device, clock
from apps.common.timing import seconds_to_repeat
from apps.epsilon.dielectric import dielectric_matrix, heads, polarizability
from apps.epsilon.transitions import Model, build_transitions

TIMED = "seconds for the sum"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m apps.epsilon", description=__doc__)
    parser.add_argument(
        "--q",
        type=float,
        nargs=3,
        default=[0.0, 0.0, 0.5],
        help="the wave vector, in the reciprocal basis (default 0 0 0.5)",
    )
    parser.add_argument(
        "--cutoff",
        type=positive_float,
        default=Model.cutoff,
        metavar="RY",
        help="the dielectric matrix keeps |q+G|² below this (default %(default)g)",
    )
    parser.add_argument(
        "--wavefunction-cutoff",
        type=positive_float,
        metavar="RY",
        help=f"the bands keep |k+G|² below this (default {Model.wavefunction_cutoff:g}, or --cutoff if more)",
    )
    parser.add_argument(
        "--bands", type=positive_int, default=Model.bands, help="4 of them occupied (default %(default)s)"
    )
    parser.add_argument(
        "--k-grid",
        type=positive_int,
        default=Model.k_grid,
        metavar="N",
        help="the shifted N×N×N grid, unfolded by symmetry (default %(default)s, which gives 32 points)",
    )
    parser.add_argument("--routine", choices=["zherk", "zgemm"], default="zherk", help="(default zherk)")
    command.add_common_arguments(parser)
    return command.run(parser, _calculate, argv)


def _calculate(arguments: argparse.Namespace, device: Device, settings: Sequence[Setting]) -> Outcome:
    xp = device.xp
    wavefunction_cutoff = arguments.wavefunction_cutoff or max(Model.wavefunction_cutoff, arguments.cutoff)
    model = Model(arguments.cutoff, wavefunction_cutoff, arguments.bands, arguments.k_grid)
    start = clock(xp)
    transitions = build_transitions(np.array(arguments.q), model, xp)
    rows, columns = transitions.m.shape
    size = f"{rows} transitions × {columns} G-vectors"
    progress(f"Matrix elements on {device.hardware}: {size}  {clock(xp) - start:.1f} s")

    summation = partial(polarizability, transitions, arguments.routine)
    runs, matrices = [], []
    for setting in settings:
        with ozaki.options(**setting.options):
            start = clock(xp)
            with ozaki.record() as log:
                chi = summation()
            seconds = clock(xp) - start
            if arguments.compare:
                seconds = seconds_to_repeat(summation, xp)
        progress(f"{setting.label or 'Sum'}: {seconds:.4g} s  {log[0]}")
        matrices.append(dielectric_matrix(transitions, chi))
        epsilon_head, inverse_head = heads(transitions, matrices[-1])
        runs.append(
            {
                "epsilon_head": epsilon_head,
                "inverse_head": inverse_head,
                "seconds": seconds,
                "emulated_share": emulated_share(log),
            }
        )

    result = {
        "title": "Silicon at q = ({:g}, {:g}, {:g}), ".format(*arguments.q) + size,
        "timed": TIMED,
        "q": arguments.q,
        "routine": arguments.routine,
        "transitions": rows,
        "g_vectors": columns,
        **runs[0],
    }
    if arguments.compare:
        differences = [float(abs(epsilon - matrices[0]).max()) for epsilon in matrices]
        result["comparison"] = compare(settings, runs, differences)
    return Outcome(result, _summary(result))


def _summary(result: Json) -> str:
    lines = [
        result["title"],
        f"head of ε    {result['epsilon_head']:15.12f}",
        f"head of ε⁻¹  {result['inverse_head']:15.12f}",
    ]
    if "comparison" in result:
        lines += ["", format_table(result["comparison"], TIMED, "largest difference in ε")]
    else:
        lines.append(f"{result['seconds']:.3g} {TIMED}, {result['emulated_share']:.1%} emulated")
    return "\n".join(lines)
