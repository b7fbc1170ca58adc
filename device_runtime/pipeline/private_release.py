"""A private update: whether a device can afford it, how it leaves, and which train configs can keep its guarantee.

- An update leaves only if up to three parties allow it: the job, through its guarantee; the app, through `DPFilter`s of
  its own; and the device's owner, through a policy and the floor of a population's link.
- Whether training fails can depend on the data. So whatever goes wrong, an update leaves in an ordinary reply, clipped
  and noised like any other.
- Nothing goes beside the update without noise: no count, no statistic and no cause of failure.
- Once the job's `DPFilter` has noised an update, no later filter of the train config can change it.
"""

import logging
import math
from collections.abc import Callable, Sequence

import numpy as np

from device_runtime.bundle.manifest import Manifest
from device_runtime.components import DLTrainer
from device_runtime.components.stats import StatsKeeper, private_loss
from device_runtime.config import TrainConfig
from device_runtime.errors import ConfigError
from device_runtime.failures import Aborted, apply_filter, failure_of, note_failure
from device_runtime.interfaces import DXO, Context, ContextKey, DataKind, Filter, Signal
from device_runtime.pipeline.gate import Gate, loss_in
from device_runtime.privacy.guarantee import Guarantee
from device_runtime.privacy.ledger import Ledger
from device_runtime.privacy.local import DPFilter, LocalDP, filter_guarantee
from device_runtime.privacy.policy import PrivacyPolicy, admit, admit_above, allows
from device_runtime.privacy.scores import SCORES, PrivateScores
from device_runtime.protocol.messages import Report
from device_runtime.tensors import Array, Tensors

_log = logging.getLogger(__name__)


class DeviceBudget:
    """The limits on one device in one job.

    `local` has the guarantee of each `DPFilter` that an update passes through, whether it is the job's or the app's.
    `policy` is None in the emulator. Raises EdgeError if it, or one of the `floors`, could never allow an update.
    """

    def __init__(
        self,
        job: Guarantee | None,
        local: Sequence[LocalDP],
        policy: PrivacyPolicy | None,
        floors: Sequence[PrivacyPolicy] = (),
    ) -> None:
        # Local noise takes the place of the job's guarantee, unless that has noised the training steps beforehand.
        of_job = [job] if job and (job.noises_steps or not local) else []
        # An update that passes through several filters is at least as private as the noisiest makes it.
        noisiest = min(local, key=lambda guarantee: guarantee.cost, default=None)
        self._limits = [*of_job, *local]
        self._costs = [*of_job, noisiest] if noisiest else of_job
        self._policies = [*floors, policy] if policy else floors
        self.guarantee = noisiest or job
        """The guarantee that protects an update as it leaves."""
        for floor in floors:
            admit_above(floor, self.guarantee)
        if policy:
            admit(policy, self.guarantee)

    def charge(self, ledger: Ledger, updates: int = 0) -> Ledger | None:
        """Return the ledger after one more update, or None if that would overspend.

        `updates` is how many of this device's the job's host has accepted.
        """
        for guarantee in self._costs:
            # The emulator's host accounts for its own noise, so that it need not store a ledger for every device.
            if self._policies or not guarantee.trusts_host:
                ledger = guarantee.charge(ledger)
        if not all(guarantee.allows(ledger, updates) for guarantee in self._limits):
            return None
        if policy := next((each for each in self._policies if not allows(each, ledger)), None):
            _log.warning(
                "declining to train: another update would bring epsilon to %.4g, and the privacy policy allows %g",
                ledger.epsilon(policy.delta),
                policy.epsilon,
            )
            return None
        return ledger


class PrivateRelease:
    """Runs the out filters of a private task, with the device half of its guarantee.

    `job` is the guarantee of the job's `privacy` section. It may be None only if there is a `DPFilter`.
    """

    def __init__(
        self,
        gate: Gate,
        job: Guarantee | None,
        config: TrainConfig,
        app_filters: Sequence[Filter],
        scores: PrivateScores | None = None,
        *,
        is_emulated: bool,
    ) -> None:
        self._gate, self._app_filters, self._scores = gate, app_filters, scores
        self._config_filters = [*(config.out_filters or ()), *(job.out_filters() if job else ())]
        self._dp_filters = [each for each in (*self._config_filters, *app_filters) if isinstance(each, DPFilter)]
        self.local = [each.guarantee for each in self._dp_filters]
        """The guarantee of each filter that noises the update."""
        self._job = job or self.local[0]
        self.clip_norm = min((it.clip_norm for it in (self._job, *self.local) if not it.noises_steps), default=None)
        """The least norm to which a whole update is clipped, or None if only examples' gradients are."""
        # No loss is sent if the app adds a DPFilter of its own, since that filter's charge covers only the update.
        self.loss = None if any(isinstance(each, DPFilter) for each in app_filters) else private_loss(config)
        self._is_emulated = is_emulated
        self._warned: set[str] = set()

    def with_scores(self, output: DXO, vector: Array) -> DXO:
        """Return an update with the device's scores, which fill their share of the norm unless DP-SGD noised them."""
        assert self._scores
        if not self._job.noises_steps:
            assert self.clip_norm
            vector = vector * np.float32(self._room(self.clip_norm) * math.sqrt(self._scores.share))
        return DXO(output.kind, output.data | {SCORES: vector}, output.meta)

    def run(self, train: Callable[[], DXO], ctx: Context, signal: Signal) -> tuple[Report, Tensors]:
        """Call `train` and the filters, and return all that may leave."""
        output = self._apply_filters(self._or_zeros(train, {}, ctx), ctx, signal)
        tensors, stats = output.data, {}
        if not self._job.device_adds_noise:  # Clipping comes last, so that no filter can lengthen the update again.
            unclipped = ctx[ContextKey.MODEL].manifest.unclipped
            bounded = {name: tensor for name, tensor in tensors.items() if name not in unclipped}
            tensors = tensors | self._clipped(bounded, self._job)
        if self.loss:
            key = ctx[ContextKey.RANDOMNESS].key("noise of the loss")
            stats["loss"] = self.loss.release(loss_in(output.meta), self._job.noise_multiplier, key)
        return Report(ticket=ctx[ContextKey.TASK_ID], outcome="done", stats=stats), tensors

    def _room(self, clip_norm: float) -> float:
        return self.loss.room_left(clip_norm) if self.loss else clip_norm

    def _clipped(self, update: Tensors, terms: Guarantee) -> Tensors:
        """Clip an update, and any scores in it, each to its share of the norm."""
        if self._scores:
            update = self._scores.clip(update, self._room(terms.clip_norm))
        return terms.clip_update(update, self.loss)

    def _apply_filters(self, output: DXO, ctx: Context, abort_signal: Signal) -> DXO:
        """Apply the config's filters and then the app's. The result's tensors have passed the gate."""
        is_sealed = False
        for component in self._config_filters:
            if is_sealed:
                output = self._apply_to_copy(component, output, ctx, abort_signal)
            else:
                output = self._apply(component, output, ctx, abort_signal)
                is_sealed = isinstance(component, DPFilter)
        try:
            for component in self._app_filters:
                if isinstance(component, DPFilter):
                    output = self._apply(component, output, ctx, abort_signal)
                else:
                    output = apply_filter(component, output, ctx, abort_signal)
            return DXO(output.kind, self._gate.tensors(output), output.meta)
        except Exception as error:
            # An app's filter may be there to hold something back, so if it fails, its input must not leave either.
            output = self._zeros_after(error, {} if self._app_filters else output.meta, ctx)
            for dp_filter in self._dp_filters:
                output = dp_filter.filter(output, ctx, abort_signal)
            return output

    def _apply(self, component: Filter, output: DXO, ctx: Context, abort_signal: Signal) -> DXO:
        if not isinstance(component, DPFilter):
            return self._or_zeros(lambda: apply_filter(component, output, ctx, abort_signal), output.meta, ctx)
        # The gate also goes before the noise, since a stray or missing tensor would change the clipping or the reply.
        update = self._or_zeros(lambda: DXO(output.kind, self._gate.tensors(output), output.meta), output.meta, ctx)
        if self.loss or self._scores:
            update.data = self._clipped(update.data, component.guarantee)
        return component.filter(update, ctx, abort_signal)

    def _apply_to_copy(self, component: Filter, sealed: DXO, ctx: Context, abort_signal: Signal) -> DXO:
        """Apply a config's filter to a copy of a noised update, and keep only what it does to `meta`.

        A filter that changes the copy is a mistake in the job. The emulator stops at it, and a real device only warns,
        since stopping could tell the host about its data.
        """
        name = type(component).__name__
        copy = DXO(sealed.kind, {key: tensor.copy() for key, tensor in sealed.data.items()}, sealed.meta)
        try:
            result = apply_filter(component, copy, ctx, abort_signal)
            is_intact = all(np.array_equal(result.data.get(key, ()), tensor) for key, tensor in sealed.data.items())
        except Aborted:
            return sealed
        except Exception as error:
            self._warn_once(name, f"{name} failed after Filter.DP, and was passed over: {failure_of(error).text}")
            return sealed
        if not is_intact:
            problem = f"out_filters: {name} cannot change an update that Filter.DP has sealed; list it before that"
            if self._is_emulated:
                raise ConfigError(problem)
            self._warn_once(name, problem)
        return DXO(sealed.kind, sealed.data, result.meta)

    def _or_zeros(self, step: Callable[[], DXO], meta: dict[str, object], ctx: Context) -> DXO:
        try:
            return step()
        except Exception as error:
            return self._zeros_after(error, meta, ctx)

    def _zeros_after(self, error: Exception, meta: dict[str, object], ctx: Context) -> DXO:
        if not isinstance(error, Aborted):
            note_failure(ctx, failure_of(error))
        return DXO(DataKind.WEIGHT_DIFF, self._gate.zeros(), meta)

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            _log.warning("%s", message)


def check_config(config: TrainConfig, job: Guarantee | None) -> None:
    """Raise a ConfigError if a train config cannot keep its own guarantee, or that of the job's `privacy` section.

    The packager checks this, and every device checks again, since it does not take the host's word for it.
    """
    require_noise_in_use(config)
    of_filter = filter_guarantee(config)
    if job and of_filter:
        raise ConfigError("out_filters: Filter.DP cannot go with a privacy section; remove one of the two")
    guarantee = job or of_filter
    if private_loss(config) and not (guarantee and guarantee.is_noised and guarantee.unit == "device"):
        raise ConfigError(
            "Handler.StatsKeeper: `private` takes a share of the budget of Filter.DP, or of privacy mode local, "
            "central or ftrl; use one of those, or remove the component to send no statistics"
        )
    if job:
        job.check_ranges()
        if job.noises_steps:
            _require_plain_trainer(config)


def check_evaluation(config: TrainConfig, manifest: Manifest) -> None:
    """Raise a ConfigError if a bundle's holdout or its private scores could get around its guarantee."""
    job = manifest.privacy
    if manifest.private_scores and not (job or filter_guarantee(config)):
        raise ConfigError("the bundle asks for private scores, but has no privacy; package it again")
    if not (job and job.noises_steps):
        return
    if manifest.holdout and manifest.holdout_by != "content":
        raise ConfigError(
            "evaluation.holdout: under mode dp_sgd, only an example's own content may decide whether it is held back, "
            "or one could move others in or out of training; remove holdout_by"
        )
    if manifest.private_scores and not isinstance(config.executors.get("evaluate"), DLTrainer | None):
        raise ConfigError("executors: mode dp_sgd cannot vouch for the scores of another executor; remove `evaluate`")


def require_noise_in_use(config: TrainConfig) -> None:
    """Raise a ConfigError if the config declares a `Filter.DP` and never applies it."""
    for name, component in config.objects.items():
        if isinstance(component, DPFilter) and component not in (config.out_filters or ()):
            raise ConfigError(
                f"component {name!r} (Filter.DP) is not in `out_filters`, so updates would leave unprotected; "
                f'list "@{name}" there, or remove it'
            )


def _require_plain_trainer(config: TrainConfig) -> None:
    """DP-SGD adds its noise inside the trainer, so nothing later could hide what another component had read."""
    if type(executor := config.find_executor("train")) is not DLTrainer:
        raise ConfigError(
            f"executors: mode dp_sgd noises the steps of Trainer.DLTrainer, and cannot vouch for those of "
            f"{type(executor).__name__}; train with the first, or use mode local"
        )
    places = {"in_filters": config.in_filters, "out_filters": config.out_filters, "handlers": config.event_handlers}
    for place, components in places.items():
        for component in components or ():
            if type(component) is not StatsKeeper:
                raise ConfigError(
                    f"{place}: under mode dp_sgd, {type(component).__name__} could carry examples around the noise; "
                    "remove it, or use mode local"
                )
