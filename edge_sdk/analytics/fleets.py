"""Where an analysis's passes are played: on emulated devices, or on a population of a standing host."""

import logging
import tempfile
import time
from contextlib import suppress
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


class _Submitted(Schema):
    """What an analysis has submitted so far, so that to run it again spends nothing twice."""

    population: str
    devices: int
    jobs: dict[str, str] = {}
    """The id of each pass's job, by the digest of its bundle."""


class HostedFleet:
    def __init__(self, job: Job, terms: Terms, host: HostClient, name: str, key: Path | None, out: Path) -> None:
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

    @cached_property
    def _submitted(self) -> _Submitted:
        wanted, population = self._job.analysis.devices, self._population
        with suppress(OSError, ValidationError):
            earlier = _Submitted.model_validate_json(self._note.read_bytes())
            if earlier.population == population["id"] and wanted in (None, earlier.devices):
                return earlier
        if not (devices := wanted or population["devices"]["active"]):
            raise EdgeError(
                f"the population {self._name!r} has no members yet; wait for devices to follow its link, or set "
                "analysis.devices to the number that each pass should wait for"
            )
        return _Submitted(population=population["id"], devices=devices)

    def play(self, asked: Pass) -> Sums:
        devices = self._submitted.devices
        privacy = self._terms.settings(devices, self._floor.min_survivors if self._floor else None)
        job = job_for(self._job.replace(data=None), asked, privacy, devices)
        with tempfile.TemporaryDirectory(prefix="edge-sdk-analysis-") as folder:
            served = self._submit(job, asked, Path(folder))
            updates = self._await(served, devices)
            served.fetch(1, Path(folder, MODEL))
            return sums_in(job, Path(folder, MODEL), updates)

    def _submit(self, job: Job, asked: Pass, folder: Path) -> JobClient:
        bundle, jobs = package_pass(job, asked, folder / BUNDLE, self._key), self._submitted.jobs
        if (digest := bundle.signed_digest) not in jobs:
            with naming(job.origin):
                require_above(self._floor, guarantee_in(job), job.eligibility, 1)
            identity = identity_of(job, job.federation, None).replace(sources=None)
            with tempfile.TemporaryFile(dir=folder) as file:
                keys = submission.Submission(identity=identity, why_no_graph="it is a pass of an analysis")
                submission.pack(file, keys, bundle, None, None)
                jobs[digest] = self._host.population(self._name).command("jobs", body=file)["id"]
            write_atomically(self._note, self._submitted.model_dump_json(indent=2).encode())
        return self._host.job(jobs[digest])

    def _await(self, served: JobClient, devices: int) -> int:
        """Wait for a pass to end, and return how many devices answered it."""
        reminded = time.monotonic()
        while (status := served.status())["state"] in ("running", "paused"):
            if time.monotonic() - reminded >= _REMINDER_SECONDS:
                reminded, done = time.monotonic(), status["working"] + status["buffered"]
                logger.info(
                    f"Job {served.id} is {status['state']}: of {figures.count(devices, 'device')}, "
                    f"{status['enrolled']:,} have joined it and {done:,} have taken its task"
                )
            time.sleep(_POLL_SECONDS)
        if status["state"] != "finished":
            raise EdgeError(
                f"the pass's job {served.id} has ended as {status['state']}; `edge-sdk admin HOST status --job "
                f"{served.id}` says why. To start afresh, which costs devices more privacy, add --overwrite"
            )
        return status["updates"]
