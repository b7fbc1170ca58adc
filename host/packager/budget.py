"""Meeting `device.max_memory`. An estimate chooses the programs, and a fresh process measures what they really take.

What a bundle says that it needs is worked out from the estimate, which the measurement only confirms or raises by a
step. So the same job gives the same bundle, although no two measurements agree to the byte.
"""

import logging
import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from device_runtime.bundle.archive import MAX_FILES, Bundle
from device_runtime.bundle.manifest import Manifest, Slot
from device_runtime.bundle.resources import RUNTIME_BYTES
from device_runtime.machine import usable_memory
from device_runtime.metrics.metric import BUILT_IN
from device_runtime.metrics.scorecard import columns_for
from exporters.errors import CompileError
from exporters.ir.batch import size_at
from exporters.staging.summary import prediction_of, summarised
from exporters.tracing.step import Trace
from host import measuring
from host.packager.programs import Emitted, Programs
from host.packager.spec import Analysis, BundleSpec

logger = logging.getLogger(__name__)

DATA_BYTES = 10_000_000
"""The room for a device's examples."""
MAX_PREDICTED_BYTES = 4_000_000
"""Under a budget, a batch's predictions are summarised if they take more than this, and over a hundredth of it."""

_MB = 1_000_000
_ENGINE_BYTES = 14_000_000
"""What an engine brings in of its own code and tables when it first runs a program."""
_THREAD_BYTES = 100_000
"""What each further thread of each loaded program takes. The programs are measured on one, whatever cores there are."""
_STEP = 1.1
"""An estimate that proves too low is raised by this factor, as often as it takes."""
_DRIFT = 1.1
"""Batches of other sizes, and further steps, leave gaps in memory. A measurement is raised by this factor for them."""
_MARGIN = 0.15
"""The share of the room that the first try leaves free, so that it is seldom followed by a second."""
_NOISE = 0.02
"""The share by which a refusal rounds its figure up, so that the next measurement is within it."""
_TRIES = 4
"""The last is always of the leanest programs."""

Drafting = Callable[[Manifest, Any], AbstractContextManager[Bundle]]
"""Writes a bundle of a manifest and its files, which lasts as long as the context."""


def summary_of(evaluation: Trace, spec: BundleSpec, analysis: Analysis) -> Trace | None:
    """Return the evaluation with a summary for its predictions, if they are large and no reader needs more."""
    budget, predictions, labels = spec.device.max_memory, prediction_of(evaluation), list(analysis.step.labels.values())
    if not budget or not predictions or analysis.reads_predictions or [label.kind for label in labels] != ["index"]:
        return None
    columns = columns_for(BUILT_IN.get(metric.type) for metric in (*spec.metrics, *spec.hosts_metrics))
    size = size_at(predictions.size, analysis.batch_size) * 4
    if not columns or (labels[0].class_count or 0) <= 2 * columns or not _is_large(size, budget):
        return None
    return summarised(evaluation, labels[0], columns)


def _is_large(predicted_bytes: int, budget: int) -> bool:
    return predicted_bytes > max(MAX_PREDICTED_BYTES, budget // 100)


def fit(programs: Programs, manifest: Manifest, drafting: Drafting) -> tuple[Manifest, dict[str, bytes]]:
    """Return the quickest programs that meet the budget, with their need in the manifest.

    With no budget nothing is measured. A device refuses a job for what it states, so it then states a lower bound.
    """
    if (budget := manifest.device.max_memory) is None:
        emitted, weights = programs.emit(manifest, None), _uploaded_bytes(manifest)
        return _stating(emitted, RUNTIME_BYTES + weights + max(weights, emitted.least))

    reserved = RUNTIME_BYTES + DATA_BYTES + _travelling_bytes(manifest)
    fixed = reserved + _held_bytes(manifest)
    room, needs = int((1 - _MARGIN) * (budget - fixed)), dict[int, int]()
    for tries_left in reversed(range(_TRIES)):
        emitted = programs.emit(manifest, room := max(room, 0) if tries_left else 0)
        unmeasured = reserved + _threads_bytes(emitted)
        estimate = unmeasured + int(_DRIFT * (fixed - reserved + emitted.estimate))
        if estimate not in needs:
            would_exhaust = estimate > max(budget, usable_memory() or math.inf)
            needs[estimate] = estimate if would_exhaust else unmeasured + _measured(emitted, drafting)
            logger.debug("With %d bytes of room, the estimate is %d and the need %d", room, estimate, needs[estimate])
        if (need := needs[estimate]) <= budget:
            return _stating(emitted, estimate * _STEP ** _steps(need / estimate), budget)
        if not room:
            break
        excess = _STEP ** (1 + _steps((need - fixed) / (budget - fixed)))
        room = 0 if emitted.estimate > room else int(emitted.estimate / excess)
    raise _refusal(budget, need, reserved)  # Only the leanest programs are sure to be tried under the next budget.


def _steps(ratio: float) -> int:
    return math.ceil(math.log(max(ratio, 1), _STEP))


def _measured(emitted: Emitted, drafting: Drafting) -> int:
    """Return the most that the programs add to a device's process, on any of their engines."""
    if len(emitted.files) > MAX_FILES - 32:
        raise CompileError("device.max_memory: it takes more programs than a bundle holds; raise it")
    with drafting(emitted.manifest, emitted.files) as draft:
        found = [measuring.measure(draft.path, engine, is_draft=True) for engine in draft.manifest.engines]
    growths = []
    for each in found:
        if isinstance(each, str) or each.peak_memory_bytes is None or each.idle_memory_bytes is None:
            reason = each if isinstance(each, str) else "this system does not report a process's memory"
            raise CompileError(f"device.max_memory: the programs cannot be measured, since {reason}; remove it")
        growths.append(each.peak_memory_bytes - each.idle_memory_bytes)
    return int(_DRIFT * max(growths))


def _stating(emitted: Emitted, need: float, budget: float = math.inf) -> tuple[Manifest, dict[str, bytes]]:
    return emitted.manifest.replace(memory=int(min(math.ceil(need / _MB) * _MB, budget))), emitted.files


def _refusal(budget: int, need: int, reserved: int) -> CompileError:
    least = math.ceil(need * (1 + _NOISE) / _MB)
    return CompileError(
        f"device.max_memory: {budget / _MB:,.0f} MB is too little, and the least that this job can do with is "
        f"{least}MB, of which {reserved / _MB:,.0f} MB is for the runtime, the data and the weights that travel; "
        "raise it to that, or use a smaller batch_size or shorter inputs, or train fewer of the weights"
    )


def _travelling_bytes(manifest: Manifest) -> int:
    """Return the room for the copies that a task makes outside its steps: the weights as they came, and the update."""
    is_recoded = manifest.privacy or manifest.compression or "Filter.DP" in manifest.component_types
    return (6 if is_recoded else 2) * _uploaded_bytes(manifest)


def _threads_bytes(emitted: Emitted) -> int:
    programs = len(emitted.files) // len(emitted.manifest.engines)
    return _THREAD_BYTES * programs * (emitted.manifest.device.threads - 1)


def _uploaded_bytes(manifest: Manifest) -> int:
    return sum(4 * math.prod(weight.shape) for weight in manifest.weights if weight.is_uploaded)


def _held_bytes(manifest: Manifest) -> int:
    """Estimate what training holds between steps, and what the self-test needs for its batches and its answers."""
    train = manifest.train
    longest = {name: each.max for name, each in train.lengths.items()}

    def size(slots: Iterable[Slot], *roles: str) -> int:
        shapes = ((slot.shape_for(train.max_batch, longest), slot.dtype) for slot in slots if slot.role in roles)
        return sum(abs(math.prod(shape)) * np.dtype(dtype).itemsize for shape, dtype in shapes)

    carried = size(train.outputs, "state") + 4 * size(train.outputs, "weight")
    return _ENGINE_BYTES + carried + 4 * size(train.inputs, "feature", "label")
