"""The pipeline that takes one task from the host's weights to the answer.

Every Python device, real or emulated, runs it:

    budget -> in filters -> executor -> error feedback -> out filters -> clipping and noise -> gate -> encoding

- A pipeline keeps nothing of a task. What a device must remember goes in and comes out as a `DeviceState`.
- A fault in a component or in the data is reported, and never raised.
- The ledger is charged only if an update leaves.
"""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from device_runtime.bundle.manifest import Manifest
from device_runtime.components import DLTrainer, components_of, find_trainer
from device_runtime.components.dp_sgd import DPSGDTrainer
from device_runtime.components.evaluator import Evaluator
from device_runtime.components.stats import StatsKeeper, gathers_stats
from device_runtime.components.trainer import TAKES_ROWS
from device_runtime.compression import Codec
from device_runtime.data.device_data import with_own_lengths
from device_runtime.data.examples import fit_feature, fit_label
from device_runtime.data.records import Field
from device_runtime.engines.compiled import fitted_part
from device_runtime.engines.interface import Model
from device_runtime.errors import ConfigError, DataError, fault_in
from device_runtime.failures import (
    Aborted,
    Failure,
    apply_filter,
    checked,
    failure_of,
    note_failure,
    noted_failure,
    stop_if_aborted,
)
from device_runtime.interfaces import (
    DXO,
    Context,
    ContextKey,
    DataKind,
    Dataset,
    DataSource,
    EventType,
    Filter,
    MetaKey,
    Signal,
    rows_in,
)
from device_runtime.metrics.scorecard import Scorecard
from device_runtime.pipeline.gate import Disclosure, Gate, open_report
from device_runtime.pipeline.holdout import HoldoutSource
from device_runtime.pipeline.private_release import DeviceBudget, PrivateRelease, check_config, check_evaluation
from device_runtime.pipeline.private_scores import private_scores
from device_runtime.pipeline.readiness import Idle, below_minimum, nothing_to_learn
from device_runtime.pipeline.state import DeviceState, ErrorFeedback, ModelWithLocalTensors
from device_runtime.privacy.dp_sgd import DPSGD
from device_runtime.privacy.guarantee import Guarantee
from device_runtime.privacy.local import DPFilter, filter_guarantee
from device_runtime.privacy.policy import PrivacyPolicy
from device_runtime.protocol.messages import Report, Task
from device_runtime.randomness import Randomness
from device_runtime.tensors import Array, Tensors

_SURELY_ENOUGH = 64
"""A holdout takes at most half, so of this many examples it all but surely leaves a batch, and need not be drawn."""

_log = logging.getLogger(__name__)


class TaskResult(NamedTuple):
    report: Report
    tensors: Tensors
    """The update as the job encodes it, or the totals of an evaluation's metrics."""
    state: DeviceState
    """The device's next state. Store it before sending the rest, or a crash could forget a privacy charge."""


class Pipeline:
    """A bundle's plan, ready to run. One pipeline can serve many devices in turn."""

    def __init__(
        self,
        model: Model,
        components: Mapping[str, type] | None = None,
        in_filters: Sequence[Filter] = (),
        out_filters: Sequence[Filter] = (),
        policy: PrivacyPolicy | None = None,
        floors: Sequence[PrivacyPolicy] = (),
    ) -> None:
        """The app's own filters go outermost, first in and last out, so that no config can undo them.

        Raises EdgeError if the config cannot keep the job's guarantee, or if that is less than `policy` or one of
        a population's `floors` demands. The emulator gives no policy.
        """
        if any(isinstance(each, DPFilter) for each in in_filters):
            raise ConfigError("Filter.DP among the in filters would protect nothing; make it an out filter")
        self._model, self._gate = model, Gate(model.manifest)
        self._codec = Codec.of_uploads(model.manifest)
        self._config = config = components_of(model.bundle, components)
        guarantee = model.manifest.privacy
        check_config(config, guarantee)
        check_evaluation(config, model.manifest)
        self._in_filters = [*in_filters, *(config.in_filters or ())]
        self._out_filters = [*(config.out_filters or ()), *out_filters]

        self._trainer = trainer = find_trainer(config)
        evaluator = config.executors.get("evaluate", trainer)  # The executor for `*` would train instead.
        scorecard = Scorecard.of(model.manifest, model.manifest.metrics, components)
        self._holdout = model.manifest.holdout
        # Under DP-SGD even a share of 0 goes through the holdout, which alone keeps scored examples out of training.
        self._is_split = bool(self._holdout or (model.manifest.private_scores and isinstance(guarantee, DPSGD)))
        self._totals = scorecard.sizes if self._holdout is not None else {}
        if isinstance(evaluator, DLTrainer):
            evaluator = Evaluator(evaluator, scorecard)
        self._executors = {"train": config.find_executor("train"), "evaluate": evaluator}
        if isinstance(guarantee, DPSGD):
            self._executors["train"] = DPSGDTrainer(trainer, guarantee)
        self._sends_raw_stats = all(each.raw_statistics for each in (policy, *floors) if each)
        self._release = None
        if guarantee or filter_guarantee(config) or any(isinstance(each, DPFilter) for each in out_filters):
            self._release = PrivateRelease(
                self._gate,
                guarantee,
                config,
                tuple(out_filters),
                model.manifest.private_scores,
                is_emulated=policy is None,
            )
        readers = (self._executors["train"], *self._out_filters, *(config.event_handlers or ()))
        self._takes_rows = not self._release and all(type(each) in (DLTrainer, StatsKeeper) for each in readers)
        self._budget = DeviceBudget(guarantee, self._release.local if self._release else (), policy, floors)

    @property
    def privacy(self) -> Guarantee | None:
        """The guarantee under which updates are charged to the ledger, or None if they are not charged."""
        guarantee = self._budget.guarantee
        return guarantee if guarantee and guarantee.has_price else None

    @property
    def disclosure(self) -> Disclosure:
        is_raw = self._sends_raw_stats and not self._release
        stats = ("loss", "steps", "seconds") if is_raw and gathers_stats(self._config) else ()
        sends_loss = bool(self._release and self._release.loss)
        return Disclosure(self._model.manifest, self._budget.guarantee, is_raw, stats, sends_loss)

    def check(self, data: DataSource, abort_signal: Signal, *, is_fitted: bool) -> None:
        """Raise a DataError if a task could only fail on `data`, which `is_fitted` if it is known to fit the manifest.

        Only local noise turns away a device with nothing to learn from. The other modes promise that such a device
        cannot be told from any other.
        """
        manifest, guarantee, signal = self._model.manifest, self._budget.guarantee, Signal(abort_signal)
        needs_signal = guarantee is not None and guarantee.noises_updates
        if is_fitted and not needs_signal:
            return
        ctx = self._context(Task(ticket="", version=0, lr=manifest.lr), data, DeviceState(), Randomness())
        try:
            with np.errstate(all="ignore"):
                dataset = ctx[ContextKey.DATA_SOURCE].get_dataset("train", ctx)
                if not isinstance(self._executors["train"], DLTrainer | DPSGDTrainer):
                    return  # Another executor reads the dataset in its own way.
                if not is_fitted and not manifest.has_sequences:  # Sequences were fitted as they were read.
                    _require_fit(dataset, self._trainer, manifest, ctx, signal)
                if needs_signal and (idle := nothing_to_learn(dataset, self._trainer, manifest)):
                    raise DataError(f"an update would spend this device's privacy budget on noise alone: {idle.text}")
        except Aborted:
            stop_if_aborted(abort_signal)
        except DataError:
            raise
        except Exception as error:
            raise DataError(f"the data cannot be read: {fault_in(error, type(data).__name__)}") from error

    def why_idle(self, data: DataSource) -> Idle | None:
        """Return why `data` gives the device no place in a round, if it does not."""
        manifest = self._model.manifest
        if self._release or not self._sends_raw_stats:
            return below_minimum(None, manifest)
        ctx = self._context(Task(ticket="", version=0, lr=manifest.lr), data, DeviceState(), Randomness())
        with suppress(Exception):  # A task would meet the same fault in an app's source, and report it.
            dataset = with_own_lengths(data, manifest).get_dataset("train", ctx)
            ineligible = below_minimum(size := dataset.size(), manifest)
            if ineligible or not isinstance(self._executors["train"], DLTrainer):
                return ineligible
            if self._holdout and size < _SURELY_ENOUGH:
                dataset = ctx[ContextKey.DATA_SOURCE].get_dataset("train", ctx)
            return nothing_to_learn(dataset, self._trainer, manifest)
        return None

    def run(
        self,
        task: Task,
        weights: Tensors,
        data: DataSource,
        state: DeviceState,
        randomness: Randomness,
        abort_signal: Signal,
        *,
        updates: int = 0,
        on_failure: Callable[[Failure], None] = lambda failure: _log.warning("a task failed: %s", failure.text),
    ) -> TaskResult:
        """Answer `task`, leaving `weights` untouched.

        `updates` is how many of this device's the job's host has accepted. `on_failure` is given any failure in full.
        The report holds only its cause, and under privacy no trace of it.
        """
        ctx = self._context(task, data, state, randomness)
        signal = Signal(abort_signal)  # A component that fires it stops this task alone.
        with np.errstate(all="ignore"):  # The gate finds any overflow.
            if task.kind == "train":
                score = partial(self._private_scores, task, weights, data, state, randomness, signal)
                result = self._train(task, weights, state, updates, score, ctx, signal)
            else:
                result = self._evaluate(task, weights, state, ctx, signal)
        if abort_signal.triggered:
            return _empty_result(task, "aborted", state)
        if failure := noted_failure(ctx):
            on_failure(failure)
        return result

    def _context(self, task: Task, data: DataSource, state: DeviceState, randomness: Randomness) -> Context:
        model = ModelWithLocalTensors(self._model, state) if self._model.bundle.local else self._model
        data = with_own_lengths(data, self._model.manifest)
        return Context(
            {
                ContextKey.RUNNER: self,
                ContextKey.MODEL: model,
                ContextKey.COMPONENTS: self._config.objects,
                ContextKey.EVENT_HANDLERS: self._config.event_handlers,
                ContextKey.DATA_SOURCE: HoldoutSource(data, self._model.manifest, state) if self._is_split else data,
                ContextKey.RANDOMNESS: randomness,
                ContextKey.TASK_ID: task.ticket,
                ContextKey.TASK_NAME: task.kind,
                ContextKey.EXECUTOR: self._executors[task.kind],
                TAKES_ROWS: self._takes_rows,
            }
        )

    def _train(
        self,
        task: Task,
        weights: Tensors,
        state: DeviceState,
        updates: int,
        score: Callable[[], Array],
        ctx: Context,
        signal: Signal,
    ) -> TaskResult:
        if (ledger := self._budget.charge(state.ledger, updates)) is None:
            return _empty_result(task, "declined", state)
        with_local = model if isinstance(model := ctx[ContextKey.MODEL], ModelWithLocalTensors) else None
        bound = self._release.clip_norm if self._release else None
        feedback = ErrorFeedback(self._codec, self._gate, state, bound, self._model.manifest.privacy)

        def train() -> DXO:
            output = self._execute(task, weights, ctx, signal)
            if with_local:
                with_local.finish()
            if self._release and self._model.manifest.private_scores:
                output = self._release.with_scores(output, score())
            return feedback.correct(output)

        if self._release:
            report, update = self._release.run(train, ctx, signal)
        else:
            report, update = self._release_openly(train, self._gate.tensors, ctx, signal)
        if report.outcome != "done":
            return TaskResult(report, {}, state)
        if ledger is not state.ledger:
            state = state.replace(ledger=ledger)
        if update:  # Encoding comes last, so that it sees only what may leave.
            update = self._codec.encode(update, ctx[ContextKey.RANDOMNESS])
            state = feedback.remember(update, state)
        if isinstance(source := ctx[ContextKey.DATA_SOURCE], HoldoutSource):
            state = source.kept_in(state)
        return TaskResult(report, update, with_local.kept_in(state) if with_local else state)

    def _private_scores(
        self, task: Task, weights: Tensors, data: DataSource, state: DeviceState, randomness: Randomness, signal: Signal
    ) -> Array:
        """Score the weights that a training task starts from, for its update to carry."""
        task, manifest = task.replace(kind="evaluate"), self._model.manifest
        assert manifest.private_scores
        if not (self._sends_raw_stats or self.privacy or (manifest.privacy and manifest.privacy.is_noised)):
            return np.zeros(manifest.private_scores.size, np.float32)

        def totals(ctx: Context) -> Tensors:
            return self._gate.totals(self._execute(task, weights, ctx, Signal(signal)), self._totals)

        return private_scores(manifest, totals, self._context(task, data, state, randomness))

    def _evaluate(self, task: Task, weights: Tensors, state: DeviceState, ctx: Context, signal: Signal) -> TaskResult:
        # Metrics have no noise, and a host that chooses the weights could read the data off them.
        if self._release or not self._sends_raw_stats:
            return _empty_result(task, "declined", state)
        score = partial(self._execute, task, weights, ctx, signal)
        return TaskResult(
            *self._release_openly(score, partial(self._gate.totals, sizes=self._totals), ctx, signal), state
        )

    def _release_openly(
        self, work: Callable[[], DXO], admit: Callable[[DXO], Tensors], ctx: Context, signal: Signal
    ) -> tuple[Report, Tensors]:
        """Call `work` and the out filters in a job without privacy, and return what the gate will `admit`."""
        ticket, tensors = ctx[ContextKey.TASK_ID], {}
        try:
            output = work()
            # A filter that builds a new DXO and forgets its `meta` should not change the update's weight.
            examples = output.meta.get(MetaKey.EXAMPLES)
            for component in self._out_filters:
                output = apply_filter(component, output, ctx, signal)
            tensors, report = admit(output), open_report(ticket, {MetaKey.EXAMPLES: examples, **output.meta})
        except Aborted:
            report = Report(ticket=ticket, outcome="aborted")
        except Exception as error:
            note_failure(ctx, failure := failure_of(error))
            report = Report(ticket=ticket, outcome="failed", error=failure.cause)
        return report if self._sends_raw_stats else Report(ticket=ticket, outcome=report.outcome), tensors

    def _execute(self, task: Task, weights: Tensors, ctx: Context, signal: Signal) -> DXO:
        stop_if_aborted(signal)
        executor = self._executors[task.kind]
        if self._in_filters or type(executor) not in (DLTrainer, Evaluator):
            weights = {name: tensor.copy() for name, tensor in weights.items()}  # A plugin may write in place.
        received = DXO(DataKind.WEIGHTS, dict(weights), {MetaKey.LR: task.lr, MetaKey.MODEL_VERSION: task.version})
        ctx[ContextKey.TASK_DATA] = dict(vars(received))
        for component in self._in_filters:
            received = apply_filter(component, received, ctx, signal)
        received.meta.setdefault(MetaKey.LR, task.lr)

        if task.kind != "train":
            return checked(executor.execute(received, ctx, signal), executor, signal)
        ctx.fire_event(EventType.BEFORE_TRAIN, time.time(), signal)
        stop_if_aborted(signal)
        output = checked(executor.execute(received, ctx, signal), executor, signal)
        ctx.fire_event(EventType.AFTER_TRAIN, (time.time(), output), signal)
        stop_if_aborted(signal)
        return output


def _empty_result(task: Task, outcome: Literal["aborted", "declined"], state: DeviceState) -> TaskResult:
    return TaskResult(Report(ticket=task.ticket, outcome=outcome), {}, state)


def _require_fit(dataset: Dataset, trainer: DLTrainer, manifest: Manifest, ctx: Context, signal: Signal) -> None:
    """Read an app's own dataset as the trainer will, and raise at the first value that the step could not take.

    The manifest's ranges are those of stored values, so they hold only for what no transform has changed.
    """
    first_row = 0
    for stored in dataset.batches(trainer.batch_size):
        stop_if_aborted(signal)
        prepared = trainer.prepare(stored, ctx, signal)
        inputs, labels, rows = prepared.get_input(), prepared.get_label(), rows_in(prepared)
        field = partial(Field, origin="the DataSource", first_row=first_row)
        for slot in manifest.train.inputs:
            if slot.role == "label":
                values = field(fitted_part(labels, slot, rows), name=slot.name).finite()
                if labels is stored.get_label():
                    fit_label(values, manifest.labels[slot.name], None)
            elif slot.role == "feature":
                values = field(fitted_part(inputs, slot, rows), name=slot.name).finite()
                if inputs is stored.get_input():
                    fit_feature(values, manifest.features[slot.name].replace(shape=np.shape(values.values)[1:]))
        first_row += rows_in(stored)
