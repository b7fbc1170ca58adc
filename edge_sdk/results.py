"""What the Python API returns. Importing it loads neither NumPy nor torch."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from device_runtime.errors import EdgeError

if TYPE_CHECKING:
    import torch

    from device_runtime.mapping import MappedFile
    from host.records import RunSummary

_MOST_BYTES_READ = 256 << 20


@dataclass(frozen=True, eq=False)
class RunResult:
    """The outcome of a run. Its counts are totals across resumes."""

    rounds: int
    updates: int
    updates_per_second: float
    bytes_up: int
    bytes_down: int
    metrics: dict[str, float] | None
    """The last model's `loss`, its `accuracy` as a fraction, and any `evaluation.metrics`. None without test data."""
    privacy: dict[str, Any] | None
    """The most `epsilon` that any device has spent, and its `delta`. None without differential privacy.

    It also has `seeded_noise` if anyone can recompute the noise, which then protects nobody.
    """
    stopped: Literal["finished", "privacy_budget", "interrupted", "failed"]
    folder: Path
    history: list[dict[str, Any]] = field(repr=False)
    """One record for each round."""
    _model: bytes | MappedFile = field(repr=False)
    baseline: dict[str, Any] | None = None
    """Under `emulator.baseline`: the `metrics` of the same model after as many `examples` of the pooled data."""
    fleet: dict[str, Any] | None = None
    """Simulated hours, wasted work, and the cost of the target accuracy. None unless the job has a `fleet`."""
    sizing: dict[str, Any] | None = field(default=None, repr=False)
    """Under `emulator.use_sizing`: elements and bits, down and up, in all and for each round and worker."""
    best: dict[str, Any] | None = None
    """The `version` in `best.safetensors`, its `metrics`, and the `metric` and `source` that chose it."""
    device_metrics: dict[str, Any] | None = None
    """Under `evaluation.devices`: the devices' last scores, `pooled` and as a `spread` across devices."""
    early_stop: dict[str, Any] | None = None
    """If `federation.early_stopping` ended the run: at which `version`, and when its `metric` last improved."""
    collapses: int | None = None
    """Under `federation.guard`: the number of rounds that the guard refused."""
    outliers: int | None = None
    """The number of updates that dwarfed the rest of their round and were left out of the mean."""
    failure: str | None = None
    """Why a served job has `failed`."""
    cancelled: bool | None = None
    """Whether it was the operator who `interrupted` a served job."""

    @cached_property
    def weights(self) -> dict[str, torch.Tensor]:
        """The last model, for `load_state_dict`. Only this imports torch."""
        import safetensors.torch

        from device_runtime.tensors import without_loss

        return without_loss(safetensors.torch.load(bytes(self._model)))


class JobFailed(EdgeError):
    """What `serve` raises, once all its jobs have ended, if any has failed. `results` has each job's, in order."""

    def __init__(self, message: str, results: Sequence[RunResult] = ()) -> None:
        super().__init__(message)
        self.results = list(results)


@dataclass(frozen=True)
class ExportResult:
    """What was written, and what an app must know to use it."""

    path: Path
    format: str
    bytes: int
    classes: tuple[str, ...] | dict[str, tuple[str, ...]] | None
    """The text of each class number. If the job has several labels, it is a dict with a key for each label of text."""
    pre_transforms: str | None
    """What an app must do to its inputs first, in words, or None if the file takes them raw."""
    inputs: dict[str, dict[str, Any]] | None = None
    """The `shape` and `dtype` of each input, in order. A file of weights has no `inputs` or `outputs`."""
    outputs: dict[str, dict[str, Any]] | None = None
    max_batch: int | None = None
    """The largest batch that the file takes, or None if it takes any."""
    checked_batches: tuple[int, ...] = ()
    drift: dict[str, float | None] | None = None
    """Under int8: the relative `error` from the float model, and the `agreement` of their classes."""
    version: int | None = None
    """The version that the file holds, or None if the folder does not say, as for a model that an app saved."""
    transforms: str | None = None
    """The trainer's transforms that the file applies itself, in words."""
    post_transforms: str | None = None
    """What an app must do to the outputs, in words, to get what the run scored."""
    seeded_noise: str | None = None
    """`protects nobody` if the run's privacy noise was seeded. The file's metadata then says so too."""
    lengths: dict[str, tuple[int, int]] | None = None
    """The least and the most that each free length in the `inputs` may be, if they have any."""
    encoding: Path | None = None
    """Under `data.columns`: the file of rules by which `Encoder` makes the `inputs` of raw records."""


@dataclass(frozen=True)
class SubmitResult:
    """A job that a host has taken."""

    job: str
    """Its id, by which `edge-sdk admin` knows it."""
    name: str
    population: str
    test_examples: int
    """How many examples went to the host, for it to score each version on."""
    started_from: dict[str, Any] | None
    """Under `start_from`: the `job` and the `version` whose model it starts from."""
    why_not_promotable: str | None
    """Why the job has no model for devices to predict with, if it has none. It trains all the same."""


@dataclass(frozen=True)
class AnalysisResult:
    """What an analysis has found. Each figure has a `value`, and a 95% interval for its noise from `low` to `high`."""

    name: str
    devices: int
    """How many devices answered its last pass."""
    examples: dict[str, float]
    """How many records they have."""
    max_examples: int
    """The most records that one device has counted for."""
    min_devices: int
    """The fewest devices that hold any value which was found."""
    privacy: dict[str, Any]
    """Its `mode`, the `epsilon` and `delta` that it has cost a device, and whether it had `secure_aggregation`."""
    is_emulated: bool
    statistics: dict[str, dict[str, Any]]
    """By column: the `count` and the `missing`, and then a number's `range`, `mean`, `std`, `quantiles` and
    `histogram`, or a category's `values` and `other`."""
    columns: dict[str, dict[str, Any]]
    """The rule for each column, as in the folder's `columns.json`."""
    folder: Path
    """The folder of the results, which a job may give as its `data.columns`."""


@dataclass(frozen=True)
class SweepResult:
    """The outcome of a sweep, with the trials of every start."""

    stopped: Literal["finished", "interrupted"]
    search: Literal["grid", "optuna"]
    chosen_by: dict[str, Any] | None
    """The `metric`, its `source`, and the `mode` in which it is best. That source's score of the best is optimistic."""
    best: dict[str, Any] | None
    """The best of the `trials` that finished. It is None only if the sweep was interrupted before any had a score."""
    trials: list[dict[str, Any]] = field(repr=False)
    """Each trial's `number`, `values`, `state`, `rounds`, `score`, `metrics`, `error` and run's `folder`."""
    privacy: dict[str, Any] | None
    """The `epsilon` of all the `trials` together, at `delta`, and the `epsilon_of_one`. None without privacy noise."""
    folder: Path
    job: Path | None
    """The file of a plain job that repeats the best trial."""
    report: Path


def result_in(folder: Path, summary: RunSummary) -> RunResult:
    """Read the history and the model of the run that has just ended in `folder`."""
    from device_runtime.mapping import MappedFile
    from host.store.names import HISTORY, MODEL

    history = [json.loads(line) for line in (folder / HISTORY).read_bytes().splitlines()]
    with (folder / MODEL).open("rb") as file:
        # A map outlasts a resume, which replaces the file. Windows would refuse to replace it.
        is_mapped = os.name == "posix" and (folder / MODEL).stat().st_size > _MOST_BYTES_READ
        model = MappedFile(file) if is_mapped else file.read()
    return RunResult(**summary.model_dump(mode="json"), folder=folder, history=history, _model=model)
