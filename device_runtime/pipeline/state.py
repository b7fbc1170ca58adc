"""What a device remembers between tasks: its ledger, its policy, its local tensors, and the residual of top-k.

The state is a value. A task takes one and returns the next, so a task that fails or is aborted changes nothing.
"""

import logging
from typing import Any, Self

from pydantic import Field

from device_runtime.bundle.archive import Bundle
from device_runtime.compression import Codec, TopKSparse
from device_runtime.engines.compiled import CompiledTraining
from device_runtime.engines.interface import Draws, Model, SplitTrainingRun, StepOutput, TrainingRun
from device_runtime.failures import TaskFailed
from device_runtime.interfaces import DXO, Batch
from device_runtime.pipeline.gate import Gate
from device_runtime.privacy.guarantee import Guarantee
from device_runtime.privacy.ledger import Ledger
from device_runtime.privacy.mechanism import clip
from device_runtime.privacy.policy import PrivacyPolicy
from device_runtime.schema import Schema
from device_runtime.tensors import Array, Tensors, is_finite

_LOCAL, RESIDUAL = "local", "residual"

_log = logging.getLogger(__name__)


class DeviceState(Schema):
    ledger: Ledger = Field(default_factory=Ledger)
    policy: PrivacyPolicy | None = Field(None, exclude_if=lambda it: not it)
    """The latest policy that the owner set. It holds until it is replaced, and any unsent answer has passed it."""
    kept: dict[str, Any] = Field(default_factory=dict, exclude=True, repr=False)
    """Arrays that last from one task of a job to its next, each named `owner/name`. Never write to one in place.

    They belong to one job, and are stored apart from the other fields, which belong to the device.
    """

    def kept_by(self, owner: str) -> Tensors:
        """Return the tensors that `owner` last kept. There are none at first, or if they were lost."""
        prefix = f"{owner}/"
        return {name.removeprefix(prefix): array for name, array in self.kept.items() if name.startswith(prefix)}

    def kept_like(self, owner: str, like: Tensors) -> Tensors:
        """Return the kept tensors that match `like` in name, type and shape. The bundle may have changed since."""
        return {
            name: array
            for name, array in self.kept_by(owner).items()
            if name in like and (array.dtype, array.shape) == (like[name].dtype, like[name].shape)
        }

    def keeping(self, owner: str, tensors: Tensors) -> Self:
        """Return the state with `tensors` in place of all that `owner` kept."""
        others = {name: array for name, array in self.kept.items() if not name.startswith(f"{owner}/")}
        return self.replace(kept=others | {f"{owner}/{name}": array for name, array in tensors.items()})


def _owner_under(guarantee: Guarantee | None, owner: str) -> str:
    """Return the name to keep tensors under, which is a separate one for DP-SGD.

    DP-SGD bounds one example's part in a step only if all else in that step has had its noise. What another bundle of
    the job left behind may have had none, and the host chooses the bundle.
    """
    return f"noised_{owner}" if guarantee and guarantee.noises_steps else owner


def local_tensors(bundle: Bundle, state: DeviceState) -> Tensors:
    """Return the device's local tensors, which are the bundle's until it has trained."""
    return bundle.local | state.kept_like(_owner_under(bundle.manifest.privacy, _LOCAL), bundle.local)


class ModelWithLocalTensors:
    """A model together with one device's local tensors, for one task.

    Local tensors are trained like the rest, and never leave: a personal head (FedPer; Arivazhagan et al., 2019), or
    personal statistics (FedBN; Li et al., 2021). They join the host's weights inside the model, and are in no DXO. So
    no filter or handler sees them, they take none of an update's clip norm, and an executor need not know of them.
    """

    def __init__(self, model: Model, state: DeviceState) -> None:
        self.bundle, self.manifest, self.engine = model.bundle, model.manifest, model.engine
        self._model, self._local = model, local_tensors(model.bundle, state)
        self._latest: TrainingRun | SplitTrainingRun | None = None
        self._trained: Tensors | None = None

    def train(self, weights: Tensors, lr: float, draws: Draws) -> TrainingRun:
        self._latest = run = self._model.train(self._local | weights, lr, draws)
        return run

    def train_split(self, weights: Tensors, lr: float, draws: Draws) -> SplitTrainingRun:
        self._latest = run = self._model.train_split(self._local | weights, lr, draws)
        return run

    def evaluate(self, weights: Tensors, batch: Batch, draws: Draws | None = None) -> StepOutput:
        return self._model.evaluate(self._local | weights, batch, draws)

    def finish(self) -> None:
        """Take the local tensors from the executor's last training run. Call this once the executor has returned."""
        if self._latest:
            run = self._latest
            weights = run.weights_beside_tables() if isinstance(run, CompiledTraining) else run.weights()
            self._trained = {name: weights[name].copy() for name in self._local}

    def kept_in(self, state: DeviceState) -> DeviceState:
        """Return `state` with the trained local tensors, unless they diverged and would spoil every later task."""
        if self._trained is None:
            return state
        if not all(is_finite(tensor) for tensor in self._trained.values() if tensor.dtype.kind == "f"):
            _log.warning("a task took the local tensors to NaN or infinity, so they stay as they were")
            return state
        return state.keeping(_owner_under(self.bundle.manifest.privacy, _LOCAL), self._trained)


class ErrorFeedback:
    """Error feedback for one task (Stich et al., 2018): what top-k leaves out is added to the device's next update.

        corrected = update + residual
        sent      = top_k(noise(clip(filters(corrected))))
        residual  = corrected, with zeros at the places that were sent

    The residual goes in before every filter, so it is clipped and noised with the rest, and the places are chosen from
    the noised update alone. The masking is that of Lin et al. (2018). The usual `corrected - sent` would try to undo
    the filters' work, and fill the next update with this one's noise. Other encodings get no error feedback.
    """

    def __init__(
        self, codec: Codec, gate: Gate, state: DeviceState, clip_norm: float | None, guarantee: Guarantee | None = None
    ) -> None:
        self._codec, self._gate, self._state, self._clip_norm = codec, gate, state, clip_norm
        self._owner = _owner_under(guarantee, RESIDUAL)
        self._corrected: Array | None = None

    def correct(self, output: DXO) -> DXO:
        """Return the executor's `output` with the residual added."""
        if not isinstance(self._codec.encoding, TopKSparse):
            return output
        try:
            corrected = self._codec.layout.join(self._gate.tensors(output))
        except TaskFailed:  # A filter may yet mend it. If none does, the gate will say what is wrong.
            return output
        views = self._codec.layout.split(corrected)
        for name, residual in self._state.kept_like(self._owner, views).items():
            views[name] += residual
        self._corrected = corrected.copy()  # Filters may write in place.
        return DXO(output.kind, output.data | views, output.meta)

    def remember(self, sent: Tensors, state: DeviceState) -> DeviceState:
        """Return `state` with the new residual, which is all that the encoded update `sent` left out."""
        top_k, residual = self._codec.encoding, self._corrected
        if not isinstance(top_k, TopKSparse) or residual is None:
            return state
        if self._clip_norm:  # What clipping takes off could never be sent, and would pile up for ever.
            residual = clip({"": residual}, self._clip_norm)[""]
        residual[top_k.indices(sent)] = 0
        if not is_finite(residual):
            residual.fill(0)
        return state.keeping(self._owner, self._codec.layout.split(residual))
