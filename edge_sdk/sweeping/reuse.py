"""What trials share: the data that has been loaded, and the programs that have been compiled.

A rate, the epochs and privacy's numbers are in a bundle's manifest and train config, and in none of its programs. So a
trial that differs only in those gets an earlier trial's bundle, stamped again. It has the bytes that packaging gives.
"""

import json
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from device_runtime.bundle.archive import TRAIN_CONFIG, Bundle, write_bundle
from device_runtime.bundle.planning import group_rates, plan_of
from device_runtime.components import find_trainer
from device_runtime.config.resolver import TRAINER
from device_runtime.engines.interface import Model
from edge_sdk.bundling import config_of, manifest_of_run
from edge_sdk.emulator.engines import Engine, TorchEngine, load_model
from edge_sdk.job import Job, load_plugins
from edge_sdk.job.columns import is_private
from edge_sdk.job.conflicts import has_private_scores
from edge_sdk.job.data import JobData, load_data
from edge_sdk.sweeping.search import Values
from host.home import signing_key

T = TypeVar("T")

_DATA_KEPT, _MODELS_KEPT = 2, 8
_NOT_COMPILED = ("federation", "fleet", "privacy", "train")
"""The sections that no program depends on, but for what `_compiled_part` takes from them."""
_NOT_LOADED = (*_NOT_COMPILED, "compression", "device", "emulator", "model")


class Shelf:
    """Keeps the latest data and models of one sweep. The bundle of the trial at hand lies in the folder `scratch`."""

    def __init__(self, scratch: Path) -> None:
        self._scratch, self._stamps = scratch, 0
        self._data: OrderedDict[Hashable, JobData] = OrderedDict()
        self._models: OrderedDict[Hashable, tuple[Bundle, Engine]] = OrderedDict()

    def data(self, job: Job, values: Values, run: Path | None = None) -> JobData:
        key = _without(values, _NOT_LOADED), is_private(job)
        return _kept(self._data, key, _DATA_KEPT, lambda: load_data(job, manifest_of_run(run)))

    def packaged(self, job: Job, values: Values, run: Path | None) -> tuple[JobData, Model, Engine]:
        """Return what the emulator needs of the `job` that these `values` make, which may resume a `run`."""
        data = self.data(job, values, run)

        def compiled() -> tuple[Bundle, Engine]:
            model, engine = load_model(job, data, run)
            return model.bundle, engine

        key = _without(values, _NOT_COMPILED), _compiled_part(job)
        bundle, engine = _kept(self._models, key, _MODELS_KEPT, compiled)
        on_host = (job.emulator.server_device or "cpu",)
        own = replace(engine, devices=on_host) if isinstance(engine, TorchEngine) else engine
        return data, own.open(self._stamped(bundle, job), 0), engine

    def _stamped(self, bundle: Bundle, job: Job) -> Bundle:
        (self._scratch / f"{self._stamps}.edge").unlink(missing_ok=True)
        self._stamps += 1  # A node of a cluster knows a file by its name.
        path = self._scratch / f"{self._stamps}.edge"
        plan, lr = plan_of(job.train, load_plugins(job.plugins)), find_trainer(config_of(job)).lr
        files = {name: bundle.read(name) for name in bundle.manifest.files}
        files[TRAIN_CONFIG] = json.dumps(job.train, indent=2).encode()
        write_bundle(path, bundle.manifest.replace(plan=plan, lr=lr, privacy=job.guarantee), files, signing_key())
        return Bundle(path)


def _kept(cache: OrderedDict[Hashable, T], key: Hashable, most: int, make: Callable[[], T]) -> T:
    if key not in cache:
        if len(cache) == most:
            cache.popitem(last=False)
        cache[key] = make()
    cache.move_to_end(key)
    return cache[key]


def _without(values: Values, sections: tuple[str, ...]) -> str:
    return json.dumps({key: value for key, value in values.items() if key.partition(".")[0].strip() not in sections})


def _compiled_part(job: Job) -> str:
    """Return what of a job's train config and privacy the packager acts on."""
    components: list[dict[str, Any]] = job.train["components"]
    # A program holds the ratio of each group's rate to the trainer's.
    rate = () if any(group_rates(each.get("args") or {}) for each in components) else ("lr",)

    def compiled_args(component: dict[str, Any]) -> dict[str, Any]:
        kind = component["type"]
        free = (*rate, "epoch", "shuffle") if kind == TRAINER else rate if kind.startswith("Optimizer.") else ()
        return {key: value for key, value in (component.get("args") or {}).items() if key not in free}

    train = job.train | {"components": [each | {"args": compiled_args(each)} for each in components]}
    return json.dumps([train, job.privacy and job.privacy.mode, has_private_scores(job)])
