"""Writing a manifest's programs for each engine, in as many stages as the room for their work requires."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

from device_runtime.bundle.manifest import FreeLength, Manifest, Program, Stage
from exporters.backends import backend_for, list_operators
from exporters.ir.lengths import lengths_in
from exporters.staging.planning import Plan, Planner
from exporters.staging.stages import fingerprint
from exporters.tracing.step import Trace
from host.measuring import MAX_ROWS

_STEPS = ("train", "gradient")


class Emitted(NamedTuple):
    manifest: Manifest
    files: dict[str, bytes]
    estimate: int
    """The estimated bytes of the loaded programs and of their work, at its peak."""
    least: int
    """The bytes of work that no device can do without, since its self-test takes as much however few its examples."""


class Programs:
    """The traced functions of a bundle. Each stands in its manifest as one stage, until it is emitted."""

    def __init__(self, engines: tuple[str, ...], *, predicts_in_training: bool) -> None:
        """`predicts_in_training` says whether any component may read the predictions of a training step."""
        self._engines, self._predicts_in_training = engines, predicts_in_training
        self._traces: dict[str, tuple[Trace, int]] = {}
        self._planners: dict[tuple[str, bool], Planner] = {}

    def add(self, name: str, trace: Trace, least: int, most: int) -> Program:
        """Return a program of one function, which takes batches of `least` to `most` rows."""
        return self.add_stages({name: trace}, least, most)

    def add_stages(self, traces: Mapping[str, Trace], least: int, most: int) -> Program:
        """Return a program that runs these functions in turn."""
        stages = []
        for name, trace in traces.items():
            self._traces[name] = (trace := trace.without_booleans()), most
            stages.append(Stage(files=dict.fromkeys(self._engines, name), inputs=trace.inputs, outputs=trace.outputs))
        free = lengths_in(*(size for trace in traces.values() for value in trace.graph.inputs for size in value.shape))
        ranges = {each.name: FreeLength(min=each.min, max=each.max) for each in free if not each.is_measured}
        return Program(stages=tuple(stages), min_batch=least, max_batch=most, lengths=ranges)

    def emit(self, manifest: Manifest, room: int | None) -> Emitted:
        """Write every program, so that together they take no more than `room` bytes, if that can be done.

        Only one runs at a time, but each holds some memory throughout. So the step, which needs the most, is planned
        last, in what the others leave. If it is cut, it gives no predictions that nothing reads.
        """
        plans: dict[str, Plan] = {}
        is_cut = any(self._planner(name, predicts=True).is_too_large(room) for name in self._traces)
        for name in sorted(self._traces, key=lambda name: name in _STEPS):
            lasting = sum(plan.need.lasting for plan in plans.values())
            planner = self._planner(name, predicts=name not in _STEPS or self._predicts_in_training or not is_cut)
            plans[name] = planner.in_stages(None if room is None else room - lasting) if is_cut else planner.whole()
        writer = _Writer(self._engines)
        stages = {name: writer.stages(name, plans[name]) for name in self._traces}
        manifest = _with_stages(manifest, stages)
        operators = {
            engine: list_operators(engine, {writer.files[stage.files[engine]] for stage in manifest.stages})
            for engine in self._engines
        }
        needs = [plan.need for plan in plans.values()]
        estimate = sum(need.lasting for need in needs) + max(need.passing for need in needs)
        least = max(plan.in_use * MAX_ROWS // max(self._traces[name][1], MAX_ROWS) for name, plan in plans.items())
        return Emitted(manifest.replace(operators=operators), writer.files, estimate, least)

    def _planner(self, name: str, *, predicts: bool) -> Planner:
        if (name, predicts) not in self._planners:
            trace, rows = self._traces[name]
            self._planners[name, predicts] = Planner(trace if predicts else trace.without("prediction"), rows)
        return self._planners[name, predicts]


class _Writer:
    """Emits stages, and gives one file to all that compute alike."""

    def __init__(self, engines: tuple[str, ...]) -> None:
        self._engines = engines
        self._written: dict[Hashable, dict[str, str]] = {}
        self.files: dict[str, bytes] = {}

    def stages(self, name: str, plan: Plan) -> list[Stage]:
        stages, is_cut = [], len(plan.stages) > 1
        for number, (traced, rows) in enumerate(plan.stages):
            trace = traced.without_booleans()
            if (key := (fingerprint(trace.graph), rows) if is_cut else name) not in self._written:
                self._written[key] = self._write(f"{name}.{number}" if is_cut else name, trace, rows)
            stages.append(Stage(files=self._written[key], inputs=trace.inputs, outputs=trace.outputs))
        return stages

    def _write(self, stem: str, trace: Trace, rows: int) -> dict[str, str]:
        names = {engine: stem + backend_for(engine).SUFFIX for engine in self._engines}
        self.files |= {name: backend_for(engine).emit(trace.graph, rows) for engine, name in names.items()}
        return names


def _with_stages(manifest: Manifest, stages: Mapping[str, list[Stage]]) -> Manifest:
    def filled(program: Program) -> Program:
        names = (next(iter(stage.files.values())) for stage in program.stages)
        return program.replace(stages=tuple(stage for name in names for stage in stages[name]))

    split = manifest.split
    return manifest.replace(
        train=filled(manifest.train),
        evaluate=filled(manifest.evaluate),
        split=split and split.replace(gradient=filled(split.gradient), descend=filled(split.descend)),
        score=manifest.score and filled(manifest.score),
    )
