"""A sweep's folder: its terms, and for each trial a record and an ordinary run's folder."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from pydantic import ValidationError

from device_runtime.errors import EdgeError
from device_runtime.files import read_text, write_atomically
from device_runtime.privacy.ledger import Ledger
from device_runtime.schema import Schema, explain
from edge_sdk.job import Job
from host.rounds.monitor import Criterion
from host.store.folder import locked
from host.store.identity import changes
from host.store.names import REPORT, explaining_faults

TERMS, TRIALS = "edge-sweep.json", "trials"
BEST_JOB, BEST_DATA, TABLE, SUMMARY = "best.yaml", "best-data", "trials.csv", "sweep.json"

_MAX_MEBIBYTES = 16
_AGAIN = "choose another folder, or start again with --overwrite"

Stored = TypeVar("Stored", bound=Schema)


class Cost(Schema):
    """The most that a trial's models could cost one device's privacy, had the trial run to its end."""

    ledger: Ledger
    delta: float | None = None
    is_seeded: bool = False


class Trial(Schema):
    number: int
    values: dict[str, Any]
    state: Literal["running", "finished", "stopped", "failed"] = "running"
    rounds: int = 0
    metrics: dict[str, float] | None = None
    """The last model's scores, from the source that the sweep chooses by."""
    checks: dict[float, float | None] = {}
    """Its merit at each share of its rounds that it reached, or None where its score was not finite."""
    error: str | None = None
    cost: Cost | None = None


class Terms(Schema):
    """What must not change while a sweep goes on, beside what its trials' own runs would notice."""

    format: Literal[1] = 1
    keys: dict[str, Any]
    criterion: Criterion | None = None
    """The score that chooses, which is known once a trial has compiled."""

    @classmethod
    def of(cls, job: Job) -> Self:
        sweep = job.sweep.model_dump(mode="json", exclude={"trials"}) | {"is_grid": job.sweep.is_grid}
        return cls(
            keys={
                "sweep": sweep | {"order of keys": list(job.sweep.over)},
                "seed": job.seed,
                "federation": {"rounds": job.federation.rounds},
                "emulator": {"engine": job.emulator.engine, "seeded_noise": job.emulator.seeded_noise},
            }
        )


class SweepFolder:
    """A new sweep touches nothing until it saves its first trial, so a job that cannot start costs no older sweep."""

    def __init__(self, path: Path, terms: Terms, *, overwrite: bool) -> None:
        self.path, self.terms = path, terms
        self.trials: list[Trial] = []
        self._saved: Terms | None = None
        if not (path / TERMS).exists():
            if other := next(path.glob("[!.]*"), None):
                raise EdgeError(f"{path} is not a sweep, and holds files such as {other.name}; choose another folder")
        elif not overwrite:
            self._resume()

    @classmethod
    @contextmanager
    def opened(cls, path: Path, terms: Terms, *, overwrite: bool) -> Iterator[Self]:
        if path.is_file():
            raise EdgeError(f"{path} is a file, and a sweep needs a folder; choose another path")
        with locked(path):
            yield cls(path, terms, overwrite=overwrite)

    def run_of(self, number: int) -> Path:
        return self.path / TRIALS / f"{number:03}"

    def save(self, trial: Trial) -> None:
        if self._saved is None:
            self._clear()
        if self._saved != self.terms:
            write_atomically(self.path / TERMS, self.terms.model_dump_json(indent=2).encode())
            self._saved = self.terms
        for name in BEST_JOB, TABLE, SUMMARY, REPORT:  # After a `kill -9`, they would pass for the last.
            self._remove(name)
        write_atomically(self._record_of(trial.number), trial.model_dump_json(indent=2).encode())
        self.trials[trial.number - 1 :] = [trial]

    def _record_of(self, number: int) -> Path:
        return self.run_of(number).with_suffix(".json")

    def _clear(self) -> None:
        """Remove an older sweep. Its trials go in one step, so that a crash cannot leave some of them."""
        old = f".{TRIALS}.old"
        self._remove(old)
        with explaining_faults(self.path):
            if (self.path / TRIALS).exists():
                (self.path / TRIALS).rename(self.path / old)
        self._remove(old)

    def _remove(self, name: str) -> None:
        with explaining_faults(self.path):
            if (path := self.path / name).is_dir():
                shutil.rmtree(path)
            path.unlink(missing_ok=True)

    def _resume(self) -> None:
        was = _read(self.path / TERMS, Terms)
        if change := next(changes(was.keys, self.terms.keys), None):
            raise EdgeError(f"{self.path} holds another sweep: {change}; put that back, {_AGAIN}")
        self.terms = self._saved = was
        while (record := self._record_of(len(self.trials) + 1)).exists():
            self.trials.append(_read(record, Trial))
        if len(list(record.parent.glob("[0-9]*.json"))) > len(self.trials):
            raise EdgeError(f"{record} is missing, and later trials depend on it; put it back, {_AGAIN}")


def _read(path: Path, kind: type[Stored]) -> Stored:
    try:
        return kind.model_validate_json(read_text(path, _MAX_MEBIBYTES, EdgeError))
    except ValidationError as error:
        raise EdgeError(f"{path} is damaged, or is from a later release ({explain(error)}); {_AGAIN}") from None
