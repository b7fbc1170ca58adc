"""The device's half of federated averaging (McMahan et al., 2017), which the paper calls ClientUpdate.

`DLTrainer` starts from the received weights w, and runs the bundle's compiled step for E epochs, on batches of B of the
device's own n_k examples. It returns n_k and the update Δ_k, which is the new weights minus w. The host takes the
weighted mean of those (`host/aggregation/mean.py`), and steps the model by it (`host/aggregation/server_update.py`).

A task that had nothing to learn from is a failure, and never an update of zeros.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from device_runtime import mapping
from device_runtime.bundle.manifest import Manifest
from device_runtime.bundle.planning import DEFAULT_LR, scheduled_rate
from device_runtime.config import ComponentResolver, TrainConfig
from device_runtime.config.arguments import flag, number, whole_number, wrong
from device_runtime.config.resolver import has_method, no_executor
from device_runtime.engines.compiled import CompiledTraining
from device_runtime.engines.interface import TrainingRun
from device_runtime.errors import ConfigError, suggest
from device_runtime.failures import TaskFailed, failure_of, stop_if_aborted
from device_runtime.interfaces import (
    DXO,
    Batch,
    Context,
    ContextKey,
    DataKind,
    Dataset,
    EventType,
    Executor,
    MetaKey,
    Signal,
    Transform,
    by_name,
)
from device_runtime.protocol.messages import Cause
from device_runtime.ragged import all_values
from device_runtime.tensors import Array, Tensors

TAKES_ROWS = "takes_rows"
"""The key of a task's context under which the pipeline says that no component of the app's will see the update.

Its tables may then be given by row. Any other reader gets whole tensors.
"""


@dataclass(frozen=True)
class Compiled:
    """An optimizer or a loss, as a device sees it: a record of what the packager compiled into the step.

    A device accepts any name, so a new one needs no update of the app.
    """

    type: str
    """The registered type, such as `Optimizer.SGD`."""
    name: str
    """What the config calls it."""
    args: dict[str, Any] = field(default_factory=dict)


class Optimizer(Compiled):
    pass


class Loss(Compiled):
    pass


COMPILED_FAMILIES = {"Optimizer": Optimizer, "Loss": Loss}


class CompiledResolver(ComponentResolver):
    def resolve(self) -> Compiled:
        return COMPILED_FAMILIES[self.comp_type.partition(".")[0]](self.comp_type, self.comp_name, self.comp_args)


class DLTrainer(Executor):
    """`Trainer.DLTrainer`. In the paper's terms, `epoch` is E, `batch_size` is B and `lr` is η."""

    def __init__(
        self,
        epoch: int = 1,
        lr: float | None = None,
        batch_size: int = 32,
        shuffle: bool = True,
        optimizer: Optimizer | None = None,
        loss: Loss | None = None,
        transforms: Sequence[Transform] | Mapping[str, Sequence[Transform]] | None = None,
        max_grad_norm: float | None = None,
        proximal_mu: float = 0.0,
        gradient_accumulation_steps: int = 1,
    ) -> None:
        self.epoch = whole_number("epoch", epoch, 1, 100_000)
        self.batch_size = whole_number("batch_size", batch_size, 1)
        self.shuffle = flag("shuffle", shuffle)
        self.optimizer = Optimizer("Optimizer.SGD", "optimizer") if optimizer is None else optimizer
        self.loss = Loss("Loss.CrossEntropyLoss", "loss") if loss is None else loss
        if not isinstance(self.optimizer, Optimizer):
            raise wrong("optimizer", 'a reference ("@name") to an Optimizer.* component', optimizer)
        if not isinstance(self.loss, Loss):
            raise wrong("loss", 'a reference ("@name") to a Loss.* component', loss)
        if lr is None:
            self.ungrouped_lr = number(f"{self.optimizer.name}.lr", self.optimizer.args.get("lr", DEFAULT_LR), 0)
        else:
            self.ungrouped_lr = number("lr", lr, 0)
        self.lr = scheduled_rate(self.ungrouped_lr, self.optimizer.args)
        self.max_grad_norm = None if max_grad_norm is None else number("max_grad_norm", max_grad_norm)
        if self.max_grad_norm is not None and self.max_grad_norm <= 0:
            raise wrong("max_grad_norm", "above 0, or left out for no clipping", max_grad_norm)
        self.proximal_mu = number("proximal_mu", proximal_mu, 0)
        self.gradient_accumulation_steps = whole_number(
            "gradient_accumulation_steps", gradient_accumulation_steps, 1, 100_000
        )
        self.pre, self.post = _read_transforms(transforms)

    def prepare(self, batch: Batch, ctx: Context, abort_signal: Signal) -> Batch:
        """Return the batch as the model gets it."""
        return _apply(self.pre, batch, ctx, abort_signal)

    def conclude(self, batch: Batch, predictions: Array, ctx: Context, abort_signal: Signal) -> Batch:
        """Return a prepared batch and its predictions, as handlers and metrics see them."""
        return _apply(self.post, Batch(batch.get_input(), batch.get_label(), predictions), ctx, abort_signal)

    def execute(self, task_data: DXO, ctx: Context, abort_signal: Signal) -> DXO:
        """Train on the device's examples, and return the update Δ_k with their number n_k."""
        model, received = ctx[ContextKey.MODEL], task_data.data
        with _reading_data():
            dataset = ctx[ContextKey.DATA_SOURCE].get_dataset("train", ctx)
        draws = ctx[ContextKey.RANDOMNESS].generator("train")
        training = model.train(received, task_data.meta.get(MetaKey.LR, self.lr), draws)
        has_stepped = has_labels = has_loss = False
        for epoch, index, rows in self._schedule(dataset, draws):
            stop_if_aborted(abort_signal)
            if index == 0:
                training.flush()  # What is left of the last epoch makes a step of its own.
            batch, accumulated = self.prepare(rows, ctx, abort_signal), training.accumulated
            if (outcome := training.step(batch)) is not None:
                has_stepped, has_loss = True, has_loss or outcome.loss != 0
                has_labels = has_labels or has_targets(model.manifest, batch.get_label())
                seen = self.conclude(batch, outcome.predictions, ctx, abort_signal)
                event = {"loss": outcome.loss, "epoch": epoch, "iter": index, "batch": seen, "accumulated": accumulated}
                ctx.fire_event(EventType.LOSS_GENERATED, event, abort_signal)

        if not has_stepped:
            raise too_few_examples(model.manifest, dataset.size())
        if not has_labels:
            raise no_labels(model.manifest)
        names = [weight.name for weight in model.manifest.weights if weight.is_uploaded]
        update = _update(training, received, names, by_row=ctx.get(TAKES_ROWS, False))
        parameters = [weight for weight in model.manifest.weights if weight.kind == "shared"]
        # An update of zeros is no fault where the model has local parameters, which may be all that moved.
        if has_loss and not any(weight.local for weight in parameters):
            require_gradient(task_data, (update[weight.name] for weight in parameters))
        return DXO(DataKind.WEIGHT_DIFF, update, {MetaKey.EXAMPLES: dataset.size()})

    def _schedule(self, dataset: Dataset, draws: np.random.Generator) -> Iterator[tuple[int, int, Batch]]:
        with _reading_data():
            for epoch in range(self.epoch):
                for index, batch in enumerate(dataset.batches(self.batch_size, draws if self.shuffle else None)):
                    yield epoch, index, batch


def find_trainer(config: TrainConfig) -> DLTrainer:
    """Return the trainer whose loss, optimizer and transforms the bundle is compiled for."""
    executor = config.find_executor("train")
    if executor is None:
        raise no_executor(config.executors)
    if isinstance(executor, DLTrainer):
        return executor
    trainers = {name: each for name, each in config.objects.items() if isinstance(each, DLTrainer)}
    if len(trainers) > 1:
        raise ConfigError(f"a bundle holds one training step, and {', '.join(trainers)} each describe one; keep one")
    return next(iter(trainers.values()), None) or DLTrainer()


def has_targets(manifest: Manifest, labels: Any) -> bool:
    """Return whether a batch with these labels gives the loss anything to learn from, as one with none always does."""
    given = by_name(labels, manifest.labels)
    return not manifest.labels or any(
        label.ignore_index is None or np.count_nonzero(np.asarray(all_values(given[name])) != label.ignore_index)
        for name, label in manifest.labels.items()
    )


def too_few_examples(manifest: Manifest, examples: int) -> TaskFailed:
    if examples:
        text = (
            f"no training step was taken, since the model needs {manifest.train.min_batch} examples in a batch and it "
            f"has {examples:,}; give devices more data, or replace BatchNorm with LayerNorm or GroupNorm"
        )
    elif manifest.holdout:
        text = "no training step was taken, since it has no examples left to train on; lower evaluation.holdout"
    else:
        text = "no training step was taken, since it has no examples; give it some"
    return TaskFailed(Cause.TOO_FEW_EXAMPLES, text)


def no_labels(manifest: Manifest) -> TaskFailed:
    ignored = " or ".join(dict.fromkeys(str(label.ignore_index) for label in manifest.labels.values()))
    text = f"every label is {ignored}, which the loss ignores; mend the labels, or its ignore_index"
    return TaskFailed(Cause.NO_LABELS, text)


def require_gradient(task_data: DXO, changes: Iterable[Array]) -> None:
    """Raise if `changes` are all zeros, for a task whose loss was not.

    Only the first round is judged, since a model that has converged, or whose rate has decayed, also moves no weight.
    """
    is_judged = task_data.meta.get(MetaKey.MODEL_VERSION) == 0 and task_data.meta.get(MetaKey.LR)
    if is_judged and not any(change.any() for change in changes):
        raise TaskFailed(
            Cause.NO_GRADIENT,
            "no gradient moved any weight; look in the model and the loss for a step that has none, "
            "such as round, sign or argmax, or raise the trainer's lr",
        )


@contextmanager
def _reading_data() -> Iterator[None]:
    """An app's DataSource may raise any exception, and each one means that the data is at fault."""
    try:
        yield
    except Exception as error:
        raise TaskFailed(*failure_of(error, Cause.BAD_DATA)) from error


def _update(training: TrainingRun, received: Tensors, names: Sequence[str], *, by_row: bool) -> Tensors:
    if not (by_row and isinstance(training, CompiledTraining)):
        trained = training.weights()
        return {name: _change(received[name], trained[name]) for name in names}
    trained = training.weights_beside_tables()
    update = {name: _change(received[name], trained[name]) for name in names if name in trained}
    for name, table in training.tables.items():
        update |= table.change().named(name)
    return update


def _change(old: Array, new: Array) -> Array:
    """Return new minus old. It overwrites a step's output, which is in the cache, as a fresh array would not be."""
    is_ours = new.flags.writeable and not np.may_share_memory(new, old)  # An untouched tensor is still the caller's.
    change = np.asarray(np.subtract(new, old, out=new if is_ours else None))
    mapping.release([old])
    return change


def _read_transforms(transforms: Any) -> tuple[list[Transform], list[Transform]]:
    if not isinstance(transforms, Mapping):
        return _read_stage("transforms", transforms), []
    for key in transforms:
        if key not in ("pre", "post"):
            raise ConfigError(f"`transforms` has an unknown key {key!r}; {suggest(str(key), ('pre', 'post'))}")
    return _read_stage("transforms.pre", transforms.get("pre")), _read_stage("transforms.post", transforms.get("post"))


def _read_stage(name: str, stage: Any) -> list[Transform]:
    if stage is None:
        return []
    if not isinstance(stage, list | tuple):
        raise wrong(name, 'a list of references, as in ["@name"]', stage)
    for index, transform in enumerate(stage):
        if not has_method(transform, "transform"):
            raise wrong(f"{name}[{index}]", 'a reference ("@name") to a Transform', transform)
    return list(stage)


def _apply(transforms: Sequence[Transform], batch: Batch, ctx: Context, abort_signal: Signal) -> Batch:
    for transform in transforms:
        before, batch = batch, transform.transform(batch, ctx, abort_signal)
        stop_if_aborted(abort_signal)
        if not isinstance(batch, Batch):
            raise ConfigError(f"{type(transform).__name__}.transform() returned {batch!r:.60}; return a Batch")
        # NVFlare's batches have no predictions, so a transform written for it would drop them.
        if batch.get_predictions() is None and before.get_predictions() is not None:
            batch = Batch(batch.get_input(), batch.get_label(), before.get_predictions())
    return batch
