"""What `inspect` and `package` say of a bundle. Gathering it needs no host extra."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from device_runtime.bundle.archive import ADAPTER, LAYERS, PREDICTION, PREDICTION_CONSTANTS, Bundle
from device_runtime.bundle.manifest import Manifest
from device_runtime.console import inert_line
from device_runtime.errors import BundleError, ConfigError
from device_runtime.narrow import frozen_dtype
from host import figures
from host.privacy.statement import Statement
from host.reporting.pipeline import PipelineFacts, bytes_per_round, describe_model, describe_pipeline, weights_by_kind

if TYPE_CHECKING:
    from host.measuring import Measurement

_WIDTH = 100
_DP_SGD_COST = (
    "a step of DP-SGD takes one example at a time, and many times as long as the plain step that `inspect` times"
)


@dataclass(frozen=True)
class ShippingCost:
    """What it costs an app to ship a bundle on one engine."""

    engine: str
    download_bytes: int
    """The packed size of the files that a device with this engine reads."""
    program_bytes: int
    """The unpacked size of its programs."""
    operators: dict[str, tuple[str, ...]]
    measured: "Measurement | None" = None
    not_measured: str | None = None
    """Why a measurement that was asked for is missing."""

    @classmethod
    def read(cls, bundle: Bundle, engine: str) -> Self:
        manifest, sizes = bundle.manifest, bundle.sizes()
        programs = [each for stage in manifest.stages for each in stage.files.items()]
        own = {file for of, file in programs if of == engine and file in sizes}
        unread = {ADAPTER, LAYERS, PREDICTION, PREDICTION_CONSTANTS, *(file for _, file in programs)} - own
        download = sum(size for file, size in sizes.items() if file not in unread)
        return cls(engine, download, sum(map(bundle.unpacked_size, own)), manifest.operators.get(engine, {}))

    def with_measurement(self, bundle: Path) -> Self:
        from host.measuring import measure

        outcome = measure(bundle, self.engine)
        return replace(self, not_measured=outcome) if isinstance(outcome, str) else replace(self, measured=outcome)

    def as_json(self) -> dict[str, Any]:
        facts = {key: value for key, value in vars(self).items() if key != "engine"}
        return facts | {"measured": self.measured._asdict() if self.measured else None}

    def lines(self) -> Iterator[str]:
        download, programs = figures.size(self.download_bytes), figures.size(self.program_bytes)
        yield f"Download: {download}, once; its programs unpack to {programs}"
        if measured := self.measured:
            step = figures.duration(measured.step_seconds)
            yield f"Step time: {step} for {figures.count(measured.batch_size, 'row')}, on one thread of this machine"
            peak, idle = measured.peak_memory_bytes, measured.idle_memory_bytes
            if peak is None or idle is None:
                yield "Peak memory: not measured, since this system does not report it"
            else:
                whole, base = figures.size(peak), figures.size(idle)
                yield f"Peak memory: {whole} on this machine, of which {base} is Python and the runtime"
        elif self.not_measured:
            yield f"Step time and peak memory: not measured, since {self.not_measured}"
        for group, names in self.operators.items():
            yield from textwrap.wrap(f"Operators ({group}): {', '.join(names)}", _WIDTH, subsequent_indent="  ")


@dataclass(frozen=True)
class BundleFacts:
    path: Path
    size: int
    format_version: int
    signer: str
    manifest: Manifest
    pipeline: PipelineFacts
    files: dict[str, int]
    costs: tuple[ShippingCost, ...]

    @classmethod
    def read(cls, path: Path) -> Self:
        bundle = Bundle(path)
        try:
            pipeline = describe_pipeline(bundle.train_config, guarantee=bundle.manifest.privacy)
        except ConfigError as error:
            raise BundleError(f"{path} has a train config that this release cannot read: {error}") from error
        costs = tuple(ShippingCost.read(bundle, engine) for engine in bundle.manifest.engines)
        size = path.stat().st_size
        return cls(path, size, bundle.format_version, bundle.signer, bundle.manifest, pipeline, bundle.sizes(), costs)

    def with_measurements(self) -> Self:
        """Add each engine's step time and peak memory. Nothing else here runs the bundle's programs."""
        return replace(self, costs=tuple(cost.with_measurement(self.path) for cost in self.costs))

    def as_json(self) -> dict[str, Any]:
        manifest, pipeline, shown = self.manifest, self.pipeline, ("shape", "dtype", "kind", "class_count")
        return {
            "path": str(self.path),
            "bytes": self.size,
            "name": manifest.name,
            "format_version": self.format_version,
            "signer": self.signer,
            "engines": manifest.engines,
            "inputs": {name: feature.model_dump(exclude_none=True) for name, feature in manifest.features.items()},
            "label": manifest.label.model_dump(include={"name", *shown}) if len(manifest.labels) == 1 else None,
            "labels": {
                name: label.model_dump(include={*shown, "classes", "columns"})
                for name, label in manifest.labels.items()
            },
            "classes": manifest.classes,
            "weights": {kind: tally._asdict() for kind, tally in weights_by_kind(manifest).items()},
            "frozen_dtype": frozen_dtype(manifest.weights),
            "bytes_per_round": bytes_per_round(manifest),
            "compression": manifest.compression and manifest.compression.model_dump(),
            "eligibility": manifest.eligibility and manifest.eligibility.model_dump(),
            "component_types": manifest.component_types,
            "pipeline": [step._asdict() for step in pipeline.steps],
            "privacy": _privacy(pipeline.privacy) if pipeline.privacy else None,
            "memory_bytes": manifest.memory,
            "max_memory_bytes": manifest.device.max_memory,
            "files": self.files,
            "shipping": {cost.engine: cost.as_json() for cost in self.costs},
        }

    def as_sheet(self) -> dict[str, list[str]]:
        width = max(map(len, self.files))
        return {
            "Bundle": [f"{self.path} ({figures.size(self.size)})"],
            "Name": [self.manifest.name],
            "Signer": [self.signer],
            "Engines": [", ".join(self.manifest.engines) or "none, since the model does not compile"],
            **describe_model(self.manifest),
            "Pipeline": [f"{index}. {stage}: {text}" for index, (stage, text) in enumerate(self.pipeline.steps, 1)],
            "Privacy": [*self.pipeline.privacy_lines, *([_DP_SGD_COST] if self.manifest.split else [])],
            **({"Memory": [_memory(self.manifest)]} if self.manifest.memory else {}),
            "Files": [f"{name:{width}}  {figures.size(size):>8}" for name, size in self.files.items()],
            **{f"On {inert_line(cost.engine):.20}": list(cost.lines()) for cost in self.costs},
        }


def _memory(manifest: Manifest) -> str:
    budget, need = manifest.device.max_memory, figures.size(manifest.memory or 0)
    if budget:
        return f"a device needs {need}, within the budget of {figures.size(budget)}"
    return f"a device needs at least {need}, by an estimate"


def _privacy(statement: Statement) -> dict[str, Any]:
    terms = statement.guarantee
    epsilon = terms.epsilon or terms.ceiling
    return terms.model_dump() | {
        "epsilon": epsilon,
        "releases": terms.max_participations,
        "uncovered": statement.uncovered,
    }
