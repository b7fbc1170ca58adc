"""A whole emulated run, from the job to the files that it leaves."""

import importlib.util
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from device_runtime.errors import EdgeError
from device_runtime.interfaces import Signal
from device_runtime.interrupts import stop_requests
from edge_sdk.emulator.backends.base import Backend, WorkerDied
from edge_sdk.emulator.backends.pool import WorkerPool
from edge_sdk.emulator.backends.processes import ProcessBackend
from edge_sdk.emulator.baseline import run_baseline
from edge_sdk.emulator.diagnosis import require_learning, warn_of_outcome
from edge_sdk.emulator.preparation import Plan, prepare
from edge_sdk.emulator.stacks import DevicePool
from edge_sdk.emulator.training import Training, recover, resume
from edge_sdk.emulator.worker import DeviceWorker
from edge_sdk.job import Job
from edge_sdk.job.emulation import EmulatorSettings
from edge_sdk.privacy.packaged import with_noise_of_run
from edge_sdk.tracking import Observer
from host.records import FleetSummary, RunSummary, Stopped
from host.reporting import ReportedRun, write_report
from host.reporting.run import State
from host.results import write_last_model, write_results
from host.rounds.run import summarise
from host.store.emulated import EmulatedRun
from host.store.folder import check_destination
from host.store.names import REPORT, RunFolderError
from host.store.recovery import intact_bundle


def run_emulation(
    job: Job, out: Path, *, overwrite: bool = False, observer: Observer | None = None, backend: Backend | None = None
) -> RunSummary:
    """Train `job` in the folder `out`, resuming the run that is there unless told to `overwrite` it.

    Ctrl-C during training returns the run so far. While the job is still being prepared, it raises as usual.
    """
    observer = observer or Observer()
    check_destination(out, overwrite=overwrite)
    backend = backend_for(job.emulator, backend)
    with backend:
        plan = prepare(job, observer) if overwrite else prepare(with_noise_of_run(out, job), observer, out)
        return run_plan(plan, job, out, backend, observer, overwrite=overwrite)


def run_plan(plan: Plan, job: Job, out: Path, backend: Backend, observer: Observer, *, overwrite: bool) -> RunSummary:
    """Play the plan of `job` on a back end that has been entered."""
    size = min(job.emulator.workers or backend.capacity(), len(plan.stack.workers))
    fleet = replace(plan.fleet, holds_back_by_row=not overwrite and _holds_back_by_row(out))
    return _run(plan, out, WorkerPool(size, partial(DeviceWorker, fleet), backend), overwrite, observer)


def backend_for(settings: EmulatorSettings, own: Backend | None = None) -> Backend:
    """Return the back end that the job asks for, unless the caller has its `own`."""
    if own is not None:
        if not isinstance(own, Backend):
            raise EdgeError(
                f"backend: should be an instance of edge_sdk.backends.Backend, not {own!r:.60}; "
                "to name a built-in one, write emulator={'backend': 'ray'}"
            )
        return own
    if settings.backend == "processes":
        return ProcessBackend()
    if not importlib.util.find_spec("ray"):
        raise EdgeError('emulator.backend: ray is not installed; in the checkout, run: pip install ".[ray]"')
    from edge_sdk.emulator.backends.ray import RayBackend

    return RayBackend(settings)


def _holds_back_by_row(out: Path) -> bool:
    """Whether the run in `out` holds back examples by row. It must keep to that, or score what it has trained on."""
    with suppress(RunFolderError):
        return intact_bundle(out).manifest.holdout_by == "row"
    return False


def _run(plan: Plan, out: Path, pool: DevicePool, overwrite: bool, observer: Observer) -> RunSummary:
    def interrupt() -> None:
        pool.kill()
        observer.interrupted()

    with EmulatedRun(out, plan.identity, plan.model, overwrite=overwrite) as folder, stop_requests(interrupt) as stop:
        recover(plan, folder)
        if plan.outlook:
            plan.outlook.announce(is_seeded=bool(plan.seeded_noise(folder.history())))
        try:
            with suppress(KeyboardInterrupt), pool:
                _train(plan, folder, pool, observer, stop)
        except EdgeError:
            with suppress(EdgeError):  # The first fault is the one to mend.
                if folder.checkpoint().version:
                    _conclude(plan, folder, "failed")
            raise
        report = _conclude(plan, folder)
        return _with_baseline(plan, folder, report, observer, stop) if plan.wants_baseline else report.summary


def _train(plan: Plan, folder: EmulatedRun, pool: DevicePool, observer: Observer, stop: Signal) -> None:
    training = Training(plan, folder, pool)
    observer.started(training.run.version, plan.federation.rounds)
    if not training.run.ending:
        try:
            pool.start()
            training.play_rounds(observer, stop)
        except WorkerDied:
            if stop.triggered:  # A request to stop kills the workers.
                return
            raise
    if training.run.ending:
        require_learning(plan, folder.history(), training.run.weights)


def _conclude(plan: Plan, folder: EmulatedRun, state: State | None = None) -> ReportedRun:
    """Write the results from what was saved, so that they agree with a resume however training ended."""
    checkpoint, history = folder.checkpoint(), folder.history()
    metrics, scored = write_last_model(folder, checkpoint.weights, history, plan.score)
    if scored:
        history[-1] = scored
        folder.amend(scored)
    run, _ = resume(plan, folder, checkpoint)
    stopped: Stopped = run.ending or "interrupted"
    kept, epsilon = checkpoint.versions, checkpoint.epsilon
    summary = summarise(plan.rules, plan.guarantee, history, kept, metrics=metrics, epsilon=epsilon, stopped=stopped)
    if fleet := plan.conditions.fleet:
        summary = summary.replace(fleet=FleetSummary.of(history, fleet.target_accuracy))
    report = ReportedRun(plan.model.manifest, plan.pipeline, history, summary, folder.job, state)
    write_results(folder, report, kept.__getitem__)
    warn_of_outcome(plan, summary, run.budget.affordable_rounds)
    return report


def _with_baseline(
    plan: Plan, folder: EmulatedRun, report: ReportedRun, observer: Observer, stop: Signal
) -> RunSummary:
    """Train the baseline, and add it to the report. The run's own results are written by now, and so are safe."""
    summary, baseline = report.summary, None
    if summary.stopped == "interrupted" or not report.history:
        return summary
    observer.stage("Training the baseline on the pooled data")
    with suppress(KeyboardInterrupt):
        baseline = run_baseline(plan, report.history, stop)
    if baseline is None:
        return summary.replace(stopped="interrupted")
    summary = summary.replace(baseline=baseline)
    write_report(folder.path / REPORT, replace(report, summary=summary))
    return summary
