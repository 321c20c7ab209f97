"""`python tests/compile_kernels.py`: compile the kernels of sample programs for every card. Needs no GPU.

Arguments such as `80 90` name the compute capabilities to compile for, in place of all.
"""

import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import gpu_programs
import numpy as np

from ozaki.cuda import compiler, entrywise_launches, solver_launches
from ozaki.cuda.launches import SHARED_BYTES, launches

# The shared memory that one block may have, in KiB.
SHARED_LIMITS = {(8, 0): 163, (8, 6): 99, (8, 9): 99, (9, 0): 227, (10, 0): 227, (12, 0): 99}
FIRST_NVRTC = {(10, 0): (12, 8), (12, 0): (12, 8)}


def variants(card):
    programs = [*gpu_programs.usual(card), *(gpu_programs.unusual(card) if card.capability == (9, 0) else ())]
    used = {launch.variant for each in programs for step in each.head for launch in launches(step, card)}
    types = "Ddf" if card.capability == (9, 0) else "D"  # The largest type needs the most registers.
    samples = *solver_launches.samples(card, types), *entrywise_launches.samples(np.dtype("D"))
    return used | {launch.variant for launch in samples}


def compiles(card, variant):
    _, log = compiler.build(*variant, card.architecture, ("--ptxas-options=-v",))
    registers, static = (
        max(map(int, re.findall(rf"(\d+) {what}", log)), default=0) for what in ("registers", "bytes smem")
    )
    shared = static + SHARED_BYTES.get(variant.source, 0)
    complaints = "warning" in log.lower() or "Performance Loss" in log
    good = registers > 0 and shared <= 1024 * SHARED_LIMITS[card.capability] and not complaints
    summary = f"{card.architecture:7}{variant.source:16}{registers:4} registers{shared:7} bytes shared"
    print(summary, "" if good else f"FAILED\n{log}")
    return good


if __name__ == "__main__":
    version = compiler.nvrtc_version()
    print("NVRTC {}.{}".format(*version))
    named = [divmod(int(each), 10) for each in sys.argv[1:]]
    known = [each for each in SHARED_LIMITS if version >= FIRST_NVRTC.get(each, ())]
    cards = [gpu_programs.card(each) for each in named or known]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = [pool.submit(compiles, card, variant) for card in cards for variant in variants(card)]
    sys.exit(not all(job.result() for job in jobs))
