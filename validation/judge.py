"""Sets a trial's evidence against mpmath. This is the slow part, and runs in worker processes."""

from __future__ import annotations

import cmath
import math
from collections.abc import Mapping, Sequence

from validation.contenders import NATIVE
from validation.observe import Evidence, Observation
from validation.output import Row
from validation.promises import Entry, Promise, relative_errors, rms_limit
from validation.reference import Factor, Truth, true_entry
from validation.sampling import Index


def judge(evidence: Evidence) -> Row:
    """The trial's record. A result that has broken a promise says how, under "broken"."""
    rows = {i: Factor(row) for i, row in evidence.rows.items()}
    columns = {j: Factor(column) for j, column in evidence.columns.items()}
    indices = {index for observation in evidence.observations for index in observation.values}
    truths = {(i, j): true_entry(rows[i], columns[j], evidence.dtype) for i, j in indices}
    results: Row = {}
    for observation in evidence.observations:
        contender = observation.contender
        result = {"method": contender.method, "accuracy": contender.accuracy, **observation.facts}
        results[contender.label] = result
        if observation.values:
            result |= _verdict(observation, evidence, truths)
            if contender.is_default and result["rms"] > rms_limit(
                native := results[NATIVE.label].get("rms", 0.0)
            ):
                too_large = (
                    f"the rms error is {result['rms']:.3g} u·|A||B|, over 2 and twice native's {native:.3g}"
                )
                result.setdefault("broken", too_large)
    return evidence.heading | {"results": results}


def _verdict(observation: Observation, evidence: Evidence, truths: Mapping[Index, Truth]) -> Row:
    by_index = {index: truths[index].beside(index, value) for index, value in observation.values.items()}
    entries = list(by_index.values())
    # The suspects would bias a mean, so the rms is over the random grid alone.
    on_grid = relative_errors([by_index[index] for index in evidence.grid], evidence.dtype)
    verdict: Row = {
        "checked": len(entries),
        "max": max(relative_errors(entries, evidence.dtype), default=0.0),
        "rms": math.hypot(*on_grid) / math.sqrt(len(on_grid) or 1),
        "overall": _error_over_largest_entry(entries),
    }
    if not observation.contender.is_peer and (broken := _promise(observation, evidence).broken_by(entries)):
        verdict["broken"] = broken
    return verdict


def _promise(observation: Observation, evidence: Evidence) -> Promise:
    m, n, k = evidence.heading["shape"]
    contender, facts = observation.contender, observation.facts
    if contender == NATIVE:
        return Promise("entrywise", k, evidence.dtype, native_entries=m * n)
    if contender.is_default and evidence.heading["error_free"]:
        return Promise("exact", k, evidence.dtype)
    return Promise(contender.accuracy, k, evidence.dtype, facts["native_entries"], facts["bound"])


def _error_over_largest_entry(entries: Sequence[Entry]) -> float | None:
    finite = [
        (entry.error, entry.sizes.value)
        for entry in entries
        if entry.sizes and cmath.isfinite(entry.expected)
    ]
    largest = max((value for _, value in finite), default=0)
    return float(max(error for error, _ in finite) / largest) if largest else None
