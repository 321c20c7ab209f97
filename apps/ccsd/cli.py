"""The CCSD correlation energy of a closed-shell molecule, with every contraction through ozaki."""

import argparse
import statistics
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import ozaki
from apps.ccsd.dipole import dipole_moment
from apps.ccsd.fitting import auxiliary_functions
from apps.ccsd.geometry import load_molecule
from apps.ccsd.hamiltonian import Hamiltonian, build_hamiltonian
from apps.ccsd.hartree_fock import Reference, build_molecule, solve_hartree_fock
from apps.ccsd.lambda_equations import LambdaEquations
from apps.ccsd.solver import Stopping, solve_amplitudes, solve_lambda
from apps.common import command
from apps.common.command import Outcome, positive_float, positive_int, progress
from apps.common.comparison import Json, Setting, compare, emulated_share, format_table
from apps.common.device import Device, namespace, release_cached_memory, to_host
from apps.common.errors import AppError
from apps.common.text import legible
from apps.common.timing import seconds_to_repeat

TIMED = "seconds per iteration"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m apps.ccsd", description=__doc__)
    parser.add_argument("molecule", help="an XYZ file in ångström, or an S22 name such as Water_dimer")
    parser.add_argument("--basis", default="cc-pvdz", help="a basis that PySCF knows (default %(default)s)")
    parser.add_argument("--charge", type=int, default=0, help="the molecule's charge (default 0)")
    parser.add_argument("--dipole", action="store_true", help="also solve for lambda and the dipole moment")
    parser.add_argument(
        "--tolerance",
        type=positive_float,
        default=Stopping.tolerance,
        help="the residual norm that counts as converged (default %(default)g)",
    )
    limits = parser.add_mutually_exclusive_group()
    limits.add_argument(
        "--max-iterations",
        type=positive_int,
        default=Stopping.iterations,
        metavar="N",
        help="fail if not converged after N iterations (default %(default)s)",
    )
    limits.add_argument(
        "--iterations", type=positive_int, metavar="N", help="for timing: stop after N, converged or not"
    )
    command.add_common_arguments(parser)
    return command.run(parser, _calculate, argv)


def _calculate(arguments: argparse.Namespace, device: Device, settings: Sequence[Setting]) -> Outcome:
    if arguments.dipole and arguments.iterations:
        raise AppError("--dipole needs converged amplitudes: drop --iterations")
    molecule = build_molecule(load_molecule(arguments.molecule), arguments.basis, arguments.charge)
    start = time.perf_counter()
    reference = solve_hartree_fock(molecule, device.xp)
    progress(f"Hartree–Fock energy {reference.energy:.12f}  {time.perf_counter() - start:.1f} s")
    start = time.perf_counter()
    h = build_hamiltonian(reference, device.xp)
    auxiliary = int(auxiliary_functions(molecule, for_correlation=True).nao)
    sizes = {"occupied": h.occupied, "virtual": h.gaps.shape[1], "auxiliary": auxiliary}
    listing = ", ".join(f"{size} {name}" for name, size in sizes.items())
    progress(f"Integrals on {device.hardware}: {listing}  {time.perf_counter() - start:.1f} s")

    stopping = Stopping(arguments.tolerance, arguments.iterations or arguments.max_iterations)
    runs = []
    for setting in settings:
        if setting.label:
            progress(f"--- {setting.label}")
        release_cached_memory(device.xp)
        with ozaki.options(**setting.options):
            runs.append(_solve(reference, h, stopping, arguments.dipole, arguments.compare))

    result = {
        "title": legible(f"CCSD of {Path(arguments.molecule).stem} in {arguments.basis}"),
        "timed": TIMED,
        "frozen": reference.frozen,
        **sizes,
        "hf_energy": reference.energy,
        **runs[0],
    }
    if arguments.compare:
        differences = [abs(run["correlation_energy"] - runs[0]["correlation_energy"]) for run in runs]
        result["comparison"] = compare(settings, runs, differences)
    failure = None if arguments.iterations else _non_convergence(settings, runs, stopping)
    return Outcome(result, _summary(result), failure)


def _solve(reference: Reference, h: Hamiltonian, stopping: Stopping, dipole: bool, compared: bool) -> Json:
    with ozaki.record() as log:
        solution = solve_amplitudes(h, stopping)
    last = solution.iterations[-1]
    if compared:
        # Any iteration may be the first to need some kernel, since the number of moduli follows the data.
        seconds = seconds_to_repeat(solution.repeat_last, namespace(h.b))
        progress(f"The last iteration again, with no kernel to compile: {seconds:.3f} s")
    else:
        # The first iteration compiles most of the kernels, and fills the memory pool.
        later = solution.iterations[1:] or solution.iterations
        seconds = statistics.median(iteration.seconds for iteration in later)
    run: Json = {
        "correlation_energy": last.energy,
        "residual": last.residual,
        "converged": solution.converged,
        "seconds": seconds,
        "emulated_share": emulated_share(log),
        "iterations": [asdict(iteration) for iteration in solution.iterations],
    }
    if dipole and solution.converged:
        amplitudes = solution.amplitudes
        del solution  # This frees the history of DIIS, which it keeps for a repeat.
        equations = LambdaEquations(h, amplitudes)
        multipliers = solve_lambda(equations, stopping)
        run["lambda_residual"] = multipliers.iterations[-1].residual
        if multipliers.converged:
            density = to_host(equations.density(multipliers.amplitudes))
            run["dipole"] = dipole_moment(reference, density).tolist()
    return run


def _non_convergence(settings: Sequence[Setting], runs: Sequence[Json], stopping: Stopping) -> str | None:
    for setting, run in zip(settings, runs, strict=True):
        for name, key in ("CCSD", "residual"), ("lambda", "lambda_residual"):
            if run.get(key, 0.0) >= stopping.tolerance:
                which = f" ({setting.label})" if setting.label else ""
                return (
                    f"the {name} equations{which} did not converge in {stopping.iterations} iterations: the "
                    f"residual is {run[key]:.1e}; raise --max-iterations, or --tolerance from "
                    f"{stopping.tolerance:g}"
                )
    return None


def _summary(result: Json) -> str:
    caveat = "" if result["converged"] else " (not converged)"
    lines = [
        result["title"],
        f"Hartree–Fock energy {result['hf_energy']:19.12f} hartree",
        f"correlation energy  {result['correlation_energy']:19.12f} hartree{caveat}",
        f"total energy        {result['hf_energy'] + result['correlation_energy']:19.12f} hartree{caveat}",
    ]
    if "dipole" in result:
        lines.append("dipole moment       {:z.8f} {:z.8f} {:z.8f} debye".format(*result["dipole"]))
    if "comparison" in result:
        lines += ["", format_table(result["comparison"], TIMED, "energy difference")]
    else:
        lines.append(f"{result['seconds']:.3g} {TIMED}, {result['emulated_share']:.1%} emulated")
    return "\n".join(lines)
