"""`emulate --join`: dealing a job's devices out to worker processes, which play them against a real service."""

import logging
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from device_runtime.engines import ENGINES, import_engine
from device_runtime.errors import EdgeError
from device_runtime.interfaces import Signal
from device_runtime.interrupts import stop_requests
from device_runtime.machine import usable_cores
from device_runtime.protocol.link import JoinLink
from edge_sdk.emulator.backends.pool import WorkerPool
from edge_sdk.emulator.backends.processes import ProcessBackend
from edge_sdk.emulator.eligibility import eligible_devices
from edge_sdk.emulator.remote_worker import FleetWorkerSetup, WorkerStatus, fleet_worker_at
from edge_sdk.job import Job, JobError
from edge_sdk.job.data import load_data
from edge_sdk.job.settings import naming
from host.records import Stopped

logger = logging.getLogger(__name__)

_PROGRESS_SECONDS = 2.0


@dataclass(frozen=True)
class JoinSummary:
    """What the joined devices did, under the keys of a run's summary. Only the host knows the metrics."""

    rounds: int
    updates: int
    updates_per_second: float
    bytes_up: int
    bytes_down: int
    metrics: None
    privacy: dict[str, float] | None
    stopped: Stopped
    devices: int
    """How many devices enrolled."""
    failed: int
    late: int
    revoked: int


def join(job: Job, link: JoinLink) -> JoinSummary:
    if link.is_of_population:
        raise EdgeError(
            "--join: that is a population's link, where emulated devices would stay enrolled beside real ones, and "
            "train every job on this one's data; serve the job with `edge-sdk serve` and join its join.txt, or start "
            "single devices with `edge-device run`"
        )
    if job.emulator.engine not in ENGINES:
        raise JobError(
            f"{job.origin}: emulator.engine: devices that join a service run its bundle, which {job.emulator.engine} "
            f"cannot; use {' or '.join(ENGINES)}"
        )
    import_engine(job.emulator.engine)  # Devices that lack its library should not enrol.
    if job.emulator.baseline:
        logger.warning("With --join the service scores the model, so there is no baseline")
    if job.emulator.seeded_noise:
        logger.warning("With --join, devices' noise is secret whatever emulator.seeded_noise says")
    data = replace(load_data(job), test=None)
    with naming(job.origin):
        eligible_devices(job.eligibility, data)  # This only tells the user. Each device goes by the served bundle.
    size = len(data.ids)
    workers = min(job.emulator.workers or usable_cores(), size)
    logger.info("Joining %s with %s devices", link.base, f"{size:,}")
    with tempfile.TemporaryDirectory(prefix="edge-sdk-fleet-") as scratch, stop_requests(lambda: None) as stop:
        setup = partial(FleetWorkerSetup, link, data, engine=job.emulator.engine, plugins=job.plugins, seed=job.seed)
        setups = [setup(range(index, size, workers), cache=Path(scratch, str(index))) for index in range(workers)]
        # A worker's devices keep their credentials and budgets in its process, so a dead one cannot be replaced.
        with (
            ProcessBackend() as backend,
            WorkerPool(workers, partial(fleet_worker_at, setups), backend, attempts=1) as pool,
        ):
            pool.start()
            return _summarise(_follow(pool, link, stop))


def _follow(pool: WorkerPool[None, bool, WorkerStatus], link: JoinLink, stop: Signal) -> list[WorkerStatus]:
    statuses, shown, shown_at = [WorkerStatus()], "", time.monotonic()
    while not stop.triggered and not all(each.is_done for each in statuses):
        statuses = pool.each(None, any(each.is_over for each in statuses))
        if all(each.why_all_idle and not each.is_over for each in statuses):
            raise JobError(f"none of the devices can train in the served job. For one, {statuses[0].why_all_idle}")
        if time.monotonic() - shown_at >= _PROGRESS_SECONDS and (line := _progress(statuses, link)) != shown:
            logger.info("%s", line)
            shown, shown_at = line, time.monotonic()
    return statuses


def _progress(statuses: Sequence[WorkerStatus], link: JoinLink) -> str:
    if any(each.is_away for each in statuses):
        return f"Waiting for {link.base}"
    so_far = _summarise(statuses)
    return f"Round {so_far.rounds:,}: {so_far.devices:,} devices have sent {so_far.updates:,} updates"


def _summarise(statuses: Sequence[WorkerStatus]) -> JoinSummary:
    counts = sum((each.counts for each in statuses), Counter[str]())
    began = min((each.first_task for each in statuses if each.first_task), default=0.0)
    seconds = max(each.last_update or 0.0 for each in statuses) - began
    rounds, endings = max(each.versions for each in statuses), {why for each in statuses for why in each.endings}
    have_all_retired = counts["retired"] and not any(each.is_over for each in statuses)
    stopped: Stopped = "privacy_budget" if have_all_retired or "privacy_budget" in endings else "finished"
    if "failed" in endings:
        stopped = "failed"
    return JoinSummary(
        rounds=rounds,
        updates_per_second=counts["updates"] / seconds if seconds > 0 else 0.0,
        metrics=None,
        privacy=_most_spent(statuses, rounds),
        stopped=stopped if all(each.is_done for each in statuses) else "interrupted",
        devices=counts["enrolled"],
        **{key: counts[key] for key in ("updates", "bytes_up", "bytes_down", "failed", "late", "revoked")},
    )


def _most_spent(statuses: Sequence[WorkerStatus], rounds: int) -> dict[str, float] | None:
    """Return the most that any of the devices has spent. The host's noise is in no ledger, so its guarantee says."""
    busiest = max(statuses, key=lambda each: each.most_updates)
    if busiest.most_updates and (guarantee := busiest.guarantee) and guarantee.trusts_host:
        return {"epsilon": guarantee.epsilon_after(busiest.most_updates, rounds), "delta": guarantee.delta}
    return max((each.privacy for each in statuses if each.privacy), key=lambda spent: spent["epsilon"], default=None)
