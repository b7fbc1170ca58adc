"""A whole sweep, from the job's keys to the files that it leaves."""

import logging
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from device_runtime.errors import EdgeError, TemporaryError
from device_runtime.files import is_disk_full
from edge_sdk.credentials import without_credentials
from edge_sdk.emulator.backends.base import Backend
from edge_sdk.emulator.backends.warm import WarmBackend
from edge_sdk.emulator.preparation import Plan, prepare
from edge_sdk.emulator.run import backend_for, run_plan
from edge_sdk.job import Job, JobError
from edge_sdk.job.loading import Draft
from edge_sdk.job.settings import naming
from edge_sdk.results import SweepResult
from edge_sdk.sweeping.checking import check_settings, check_values, job_with
from edge_sdk.sweeping.folder import SweepFolder, Terms, Trial
from edge_sdk.sweeping.outcome import write_outcome
from edge_sdk.sweeping.privacy import composed, cost_of
from edge_sdk.sweeping.reuse import Shelf
from edge_sdk.sweeping.search import next_values
from edge_sdk.sweeping.stopping import Referee
from edge_sdk.sweeping.wording import trial_line
from edge_sdk.trackers.feeding import Feed, Trackers
from edge_sdk.tracking import Observer
from host import figures
from host.records import RoundRecord
from host.rounds.monitor import NEEDS, Criterion
from host.store.emulated import EmulatedRun
from host.store.names import DATABASE, RunFolderError
from host.store.reading import read_history

logger = logging.getLogger(__name__)


def run_sweep(
    draft: Draft, out: Path, *, overwrite: bool, tell: Callable[[str], None], backend: Backend | None = None
) -> SweepResult:
    """Run the trials that `out` lacks, and `tell` of each. Ctrl-C returns the sweep so far, once it has a trial."""
    job = draft.finish()
    check_settings(job)
    trackers, workers = Trackers([job]), WarmBackend(backend_for(job.emulator, backend))
    with ExitStack() as stack:
        folder = stack.enter_context(SweepFolder.opened(out, Terms.of(job), overwrite=overwrite))
        scratch = tempfile.TemporaryDirectory(prefix="edge-sdk-sweep-", ignore_cleanup_errors=True)
        shelf = Shelf(Path(stack.enter_context(scratch)))
        tell("Checking the keys and loading the data")
        check_values(draft, job, shelf)
        sweep = _Sweep(draft, job, folder, shelf, stack.enter_context(trackers), workers)
        tell("Compiling the model")
        sweep.require_same_job()
        try:
            with workers:
                sweep.play(tell)
        except KeyboardInterrupt:
            if not folder.trials:
                raise
            return write_outcome(draft, job, folder, is_interrupted=True)
        result = write_outcome(draft, job, folder, is_interrupted=False)
    if result.best is None:
        failed = [trial for trial in folder.trials if trial.error]
        cause = f"trial {failed[0].number} failed: {failed[0].error}" if failed else "no score was finite"
        raise EdgeError(
            f"no trial of {out} ended with a score; {cause.rstrip('.')}. Once that is mended, run it with --overwrite"
        )
    return result


class _Sweep:
    def __init__(
        self, draft: Draft, job: Job, folder: SweepFolder, shelf: Shelf, trackers: Trackers, workers: WarmBackend
    ) -> None:
        self._draft, self._job, self._folder, self._shelf = draft, job, folder, shelf
        self._trackers, self._workers = trackers, workers
        self._has_stated_cost = False

    def require_same_job(self) -> None:
        """Refuse to go on if the job has changed, by asking an earlier trial's run whether it could be resumed."""
        if trial := next(filter(self._has_run, self._folder.trials), None):
            _, plan = self._prepare(trial)
            with EmulatedRun(self._folder.run_of(trial.number), plan.identity, plan.model):
                pass

    def play(self, tell: Callable[[str], None]) -> None:
        folder, settings = self._folder, self._job.sweep
        ended = [trial for trial in folder.trials if trial.state != "running"]
        if folder.trials:
            tell(f"Resuming after {figures.count(len(ended), 'trial')}")
        for trial in filter(self._has_run, ended):  # A tracker may have missed some of them.
            self._feed(job_with(self._draft, trial.values), trial).end(trial.state, trial.rounds)
        while due := self._next():
            folder.save(trial := self._played(due))
            tell(trial_line(trial, settings.most_trials, folder.terms.criterion))

    def _has_run(self, trial: Trial) -> bool:
        return (self._folder.run_of(trial.number) / DATABASE).exists()

    def _next(self) -> Trial | None:
        trials, job = self._folder.trials, self._job
        if trials and trials[-1].state == "running":
            return trials[-1]
        values = next_values(job.sweep, job.seed, trials, self._folder.terms.criterion)
        return None if values is None else Trial(number=len(trials) + 1, values=values)

    def _prepare(self, trial: Trial) -> tuple[Job, Plan]:
        job = job_with(self._draft, trial.values)
        run = self._folder.run_of(trial.number) if trial.number <= len(self._folder.trials) else None
        return job, prepare(job, Observer(), run, packaged=self._shelf.packaged(job, trial.values, run))

    def _played(self, trial: Trial) -> Trial:
        """Play a trial, or the rest of it, and return how it has ended."""
        folder = self._folder
        try:
            job, plan = self._prepare(trial)
        except EdgeError as error:
            return _failed(trial, error)
        criterion = folder.terms.criterion or _criterion(job, plan)
        folder.terms = folder.terms.replace(criterion=criterion)
        cost = cost_of(plan.guarantee, plan.federation, has_fleet=bool(job.fleet), is_seeded=job.emulator.seeded_noise)
        folder.save(trial := trial.replace(cost=cost))
        self._state_cost(trial)

        run, feed = folder.run_of(trial.number), self._feed(job, trial)
        referee = Referee(self._job.sweep.stop_early, criterion, plan.federation, folder.trials[:-1])
        observer = _Refereed(referee, run, feed)
        try:
            summary = run_plan(plan, job, run, self._workers, observer, overwrite=False)
        except EdgeError as error:
            trial = _failed(trial.replace(rounds=observer.version, checks=referee.checks), error)
            feed.end(trial.state, trial.rounds)
            return trial
        if observer.was_interrupted or (summary.stopped == "interrupted" and not referee.has_stopped_it):
            feed.end("interrupted", summary.rounds)
            folder.save(trial.replace(rounds=summary.rounds))
            raise KeyboardInterrupt
        state = "stopped" if summary.stopped == "interrupted" else "finished"
        feed.end(state, summary.rounds)
        of_devices = summary.device_metrics.scores if summary.device_metrics else None
        metrics = summary.metrics if criterion.source == "test" else of_devices
        return trial.replace(state=state, rounds=summary.rounds, metrics=metrics, checks=referee.checks)

    def _feed(self, job: Job, trial: Trial) -> Feed:
        run = self._folder.run_of(trial.number)
        return self._trackers.feed(job, run, f"{self._folder.path.resolve().name}-{run.name}")

    def _state_cost(self, trial: Trial) -> None:
        most = self._job.sweep.most_trials
        if trial.cost and not self._has_stated_cost and (privacy := composed([trial.cost] * most)):
            one, total = figures.number(privacy["epsilon_of_one"]), figures.number(privacy["epsilon"])
            logger.warning(
                f"Each trial uses the same devices' data again. This one costs up to ε = {one}, and choosing among "
                f"{most:,} like it costs up to ε = {total}, unless that data is public"
            )
            self._has_stated_cost = True


class _Refereed(Observer):
    """Shows a trial's rounds to its referee, and stops the run as Ctrl-C would, which writes its results."""

    def __init__(self, referee: Referee, run: Path, feed: Feed) -> None:
        self._referee, self._run, self._feed = referee, run, feed
        self.version, self.was_interrupted = 0, False

    def started(self, version: int, rounds: int) -> None:
        if version:
            self._judge(read_history(self._run))

    def advanced(self, record: RoundRecord) -> None:
        self._feed.begin()
        self._judge([record])

    def interrupted(self) -> None:
        self.was_interrupted = True

    def _judge(self, records: list[RoundRecord]) -> None:
        self.version = records[-1].version
        self._referee.observe(records)
        if self._referee.has_stopped_it:
            raise KeyboardInterrupt


def _failed(trial: Trial, error: EdgeError) -> Trial:
    """Return the trial as failed, unless the fault is the machine's or the folder's, and so no fact about the trial."""
    if isinstance(error, TemporaryError | RunFolderError) or is_disk_full(error):
        raise error
    return trial.replace(state="failed", error=without_credentials(str(error)))


def _criterion(job: Job, plan: Plan) -> Criterion:
    settings, usual = job.sweep, plan.rules.best
    assert usual
    source = settings.source or usual.source
    if not (job.evaluation.devices if source == "devices" else plan.test is not None):
        raise JobError(f"{job.origin}: sweep.source: needs {NEEDS[source]}")
    if not (settings.metric or settings.mode):
        return usual._replace(source=source)
    with naming(job.origin):
        return Criterion.of(plan.scorecard, "sweep", settings.metric or usual.metric, source, settings.mode)
