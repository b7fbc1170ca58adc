"""The component types that every device has."""

from collections.abc import Mapping
from typing import Any

from device_runtime.bundle.archive import Bundle
from device_runtime.bundle.manifest import TALLY
from device_runtime.bundle.planning import plan_of
from device_runtime.components.stats import StatsKeeper
from device_runtime.components.tally import Tally
from device_runtime.components.trainer import COMPILED_FAMILIES, CompiledResolver, DLTrainer, Loss, find_trainer
from device_runtime.components.transforms import Crop, Flip, Normalize, Rotate
from device_runtime.config import TrainConfig
from device_runtime.config.grammar import parse_config
from device_runtime.privacy.local import DPFilter

__all__ = ["DLTrainer", "components_of", "find_trainer", "registry"]

_BUILT_IN = {
    "Trainer.DLTrainer": DLTrainer,
    "Transform.rotate": Rotate,
    "Transform.normalize": Normalize,
    "Transform.normalise": Normalize,
    "Transform.flip": Flip,
    "Transform.crop": Crop,
    TALLY: Tally,
    "Filter.DP": DPFilter,
    "Handler.StatsKeeper": StatsKeeper,
    **{f"{family}.*": CompiledResolver for family in COMPILED_FAMILIES},
}


def registry(extra: Mapping[str, type] | None = None) -> dict[str, Any]:
    """Return the built-in types, overlaid with an app's own. Only the packager uses an app's optimizers and losses."""
    own = {key: maker for key, maker in (extra or {}).items() if key.partition(".")[0] not in COMPILED_FAMILIES}
    return _BUILT_IN | own


def components_of(bundle: Bundle, extra: Mapping[str, type] | None = None) -> TrainConfig:
    """Build the components of a bundle's plan, from the built-in types and an app's own."""
    plan, types = bundle.manifest.plan, registry(extra)
    if replaced := [key for key, maker in _BUILT_IN.items() if types[key] is not maker]:
        plan = plan_of(bundle.train_config, replaced)  # An app's class takes the arguments as they were written.
    config = plan.build(types)
    if plan.trainer and type(trainer := config.objects[plan.trainer]) is DLTrainer:
        trainer.loss = _declared_loss(bundle.train_config, plan.trainer) or trainer.loss
    return config


def _declared_loss(train_config: Mapping[str, Any], trainer: str) -> Loss | None:
    """Return a trainer's loss, which the plan leaves out. Its arguments say how to add up batches without `score`."""
    declared = parse_config(train_config).declarations
    args = declared[trainer].args if trainer in declared else {}
    loss = declared.get(str(args.get("loss") or args.get("loss_fn")).removeprefix("@"))
    return loss and Loss(loss.type, loss.name, dict(loss.args))
