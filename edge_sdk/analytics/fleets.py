"""Where an analysis's passes are played: on emulated devices, or on a population of a standing host."""

import logging
import tempfile
import time
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Protocol

from pydantic import ValidationError

from device_runtime.engines.compiled import CompiledModel
from device_runtime.errors import EdgeError
from device_runtime.files import write_atomically
from device_runtime.privacy.accounting import epsilon_for
from device_runtime.privacy.guarantee import SLACK
from device_runtime.privacy.policy import PrivacyPolicy
from device_runtime.schema import Schema
from edge_sdk.analytics.passes import INPUT, Terms, guarantee_in, job_for, package_pass, sums_in
from edge_sdk.analytics.survey import Pass, Sums
from edge_sdk.emulator.engines import CompiledEngine
from edge_sdk.emulator.preparation import prepare
from edge_sdk.emulator.run import backend_for, run_plan
from edge_sdk.job import Job, JobError
from edge_sdk.job.data import load_encoded
from edge_sdk.job.identity import identity_of
from edge_sdk.job.settings import naming
from edge_sdk.operating.keys import current_key
from edge_sdk.tracking import Observer
from host import figures
from host.home import signing_key
from host.service.admin_client import HostClient, JobClient
from host.service.standing import submission
from host.service.standing.host import require_above
from host.store.names import BUNDLE, MODEL

SUBMITTED = "submitted.json"
_POLL_SECONDS, _REMINDER_SECONDS = 0.5, 30.0
_OPEN = "running", "paused"
_AFRESH = "pass --overwrite to ask afresh, which costs devices more privacy"

logger = logging.getLogger(__name__)


class Fleet(Protocol):
    def play(self, asked: Pass) -> Sums: ...


class EmulatedFleet:
    def __init__(self, job: Job, terms: Terms) -> None:
        self._job, self._terms = job, terms

    def play(self, asked: Pass) -> Sums:
        """Emulate a pass in a folder that is then deleted, as a run's folder is not fit to publish."""
        data = load_encoded(self._job, {INPUT: asked.encoding})
        if (devices := self._job.analysis.devices or len(data.ids)) > len(data.ids):
            raise JobError(f"{self._job.origin}: analysis.devices: the data has only {len(data.ids):,}; lower it")
        job = job_for(self._job, asked, self._terms.settings(devices), devices)
        backend = backend_for(job.emulator)
        with tempfile.TemporaryDirectory(prefix="edge-sdk-analysis-") as folder, backend:
            bundle = package_pass(job, asked, Path(folder, BUNDLE), signing_key())
            plan = prepare(job, Observer(), packaged=(data, CompiledModel(bundle), CompiledEngine("onnx")))
            summary = run_plan(
                replace(plan, outlook=None, test=None), job, Path(folder, "run"), backend, Observer(), overwrite=True
            )
            if summary.stopped == "interrupted":
                raise KeyboardInterrupt
            return sums_in(job, Path(folder, "run", MODEL), summary.updates)


class _Asked(Schema):
    """One pass. It is noted before it is submitted, so that its job is found even if the host's answer is lost."""

    digest: str
    """That of its bundle, which has the questions and the privacy."""
    earlier: tuple[str, ...]
    """The ids of the jobs that had its name already."""
    job: str | None = None


class _Submitted(Schema):
    """What an analysis has submitted so far, so that to run it again spends nothing twice."""

    population: str
    devices: int
    passes: dict[str, _Asked] = {}
    """By the names of their jobs."""


class HostedFleet:
    def __init__(
        self, job: Job, terms: Terms, host: HostClient, name: str, key: Path | None, out: Path, *, overwrite: bool
    ) -> None:
        self._job, self._terms, self._host, self._name, self._note = job, terms, host, name, out / SUBMITTED
        self._population = population = host.population(name).status()
        self._key = signing_key(current_key(population, key))
        self._floor = floor = PrivacyPolicy(**population["floor"]) if population["floor"] else None
        cost = epsilon_for(terms.mu * terms.passes**0.5, floor.delta) if floor else 0.0
        if floor and floor.epsilon and cost > floor.epsilon * (1 + SLACK):
            raise JobError(
                f"{job.origin}: the analysis is below the population's privacy floor, since it can cost a device "
                f"epsilon {cost:.4g}, where the limit is {floor.epsilon:g} for all jobs; lower privacy.epsilon"
            )
        self._overwrite, self._earlier = overwrite, self._read_note(overwrite=overwrite)

    def play(self, asked: Pass) -> Sums:
        devices = self._submitted.devices
        privacy = self._terms.settings(devices, self._floor.min_survivors if self._floor else None)
        job = job_for(self._job.replace(data=None), asked, privacy, devices)
        with tempfile.TemporaryDirectory(prefix="edge-sdk-analysis-") as folder:
            served = self._submit(job, asked, Path(folder))
            try:
                updates = self._await(served, devices)
            except KeyboardInterrupt:
                logger.info(
                    f"Job {served.id} goes on at the host. To go on with the analysis, run the same command again"
                    f"{', without --overwrite' * self._overwrite}. To end it: edge-sdk admin HOST cancel --job "
                    f"{served.id}"
                )
                raise
            served.fetch(1, Path(folder, MODEL))
            return sums_in(job, Path(folder, MODEL), updates)

    def _read_note(self, *, overwrite: bool) -> _Submitted | None:
        try:
            return _Submitted.model_validate_json(self._note.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValidationError):
            if overwrite:
                return None
            raise EdgeError(f"{self._note} cannot be read, so what was asked is unknown; {_AFRESH}") from None

    @cached_property
    def _submitted(self) -> _Submitted:
        wanted, population, earlier = self._job.analysis.devices, self._population, self._earlier
        if earlier and not self._overwrite:
            if earlier.population != population["id"] or wanted not in (None, earlier.devices):
                raise self._another_analysis()
            return earlier
        if not (devices := wanted or population["devices"]["active"]):
            raise EdgeError(
                f"the population {self._name!r} has no members yet; wait for devices to follow its link, or set "
                "analysis.devices to the number that each pass should wait for"
            )
        if earlier:  # Devices would go on paying for answers that nobody reads.
            given_up = {self._job_of(name, asked) for name, asked in earlier.passes.items()}
            for status in self._host.jobs():
                if status["id"] in given_up and status["state"] in _OPEN:
                    self._host.job(status["id"]).command("cancel")
        return _Submitted(population=population["id"], devices=devices)

    def _submit(self, job: Job, asked: Pass, folder: Path) -> JobClient:
        """Return the pass's job, which is submitted only if it never has been."""
        bundle, passes = package_pass(job, asked, folder / BUNDLE, self._key), self._submitted.passes
        is_renamed = any(name.rpartition(": ")[0] != self._job.name for name in passes)
        noted = passes.get(job.name) or _Asked(digest=bundle.signed_digest, earlier=self._jobs_named(job.name))
        if is_renamed or noted.digest != bundle.signed_digest:
            raise self._another_analysis()
        if not (found := self._job_of(job.name, noted)):
            with naming(job.origin):
                require_above(self._floor, guarantee_in(job), job.eligibility, 1)
            identity = identity_of(job, job.federation, None).replace(sources=None)
            with tempfile.TemporaryFile(dir=folder) as file:
                keys = submission.Submission(identity=identity, why_no_graph="it is a pass of an analysis")
                submission.pack(file, keys, bundle, None, None)
                self._keep(job.name, noted)
                found = self._host.population(self._name).command("jobs", body=file)["id"]
        self._keep(job.name, noted.replace(job=found))
        return self._host.job(found)

    def _keep(self, name: str, asked: _Asked) -> None:
        self._submitted.passes[name] = asked
        write_atomically(self._note, self._submitted.model_dump_json(indent=2).encode())

    def _jobs_named(self, name: str) -> tuple[str, ...]:
        return tuple(job["id"] for job in self._host.jobs(self._name) if job["name"] == name)

    def _job_of(self, name: str, asked: _Asked) -> str | None:
        return asked.job or next((each for each in self._jobs_named(name) if each not in asked.earlier), None)

    def _another_analysis(self) -> EdgeError:
        return EdgeError(
            f"{self._note.parent} is the folder of an analysis with other settings, which devices may have paid for; "
            f"change them back, or {_AFRESH}"
        )

    def _await(self, served: JobClient, devices: int) -> int:
        """Wait for a pass to end, and return how many devices answered it."""
        reminded = time.monotonic()
        while (status := served.status())["state"] in _OPEN:
            if time.monotonic() - reminded >= _REMINDER_SECONDS:
                reminded, done = time.monotonic(), status["working"] + status["buffered"]
                logger.info(
                    f"Job {served.id} is {status['state']}: of {figures.count(devices, 'device')}, "
                    f"{status['enrolled']:,} have joined it and {done:,} have taken its task"
                    + (f"; {status['hindrance']['reason']}" if status["hindrance"] else "")
                )
            time.sleep(_POLL_SECONDS)
        if status["state"] != "finished" or not status["updates"]:
            raise EdgeError(
                f"the pass's job {served.id} has ended as {status['state']}, with no result; `edge-sdk admin HOST "
                f"status --job {served.id}` says why, and you can {_AFRESH}"
            )
        return status["updates"]
