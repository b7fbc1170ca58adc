"""The packager, which turns a model and a train config into a signed bundle in a list of passes.

Passes 1 to 8 are in `_analyse`. They run the model in PyTorch, and serve every engine. Passes 9 to 12 are in `package`.
Each pass either keeps its promise, or raises an error that tells the user what to change. No pass changes the user's
own module, and no bundle with programs is written until they have trained as PyTorch does.
"""

import gc
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from device_runtime.bundle.archive import SELF_TEST, Bundle, as_written, write_bundle
from device_runtime.bundle.manifest import Manifest
from device_runtime.engines.self_test import SelfTest
from device_runtime.errors import ConfigError
from device_runtime.interfaces import Batch, Context, ContextKey, Dataset, Signal, rows_in
from device_runtime.randomness import SeededRandomness
from exporters.eager import TorchModel
from exporters.errors import CompileError
from exporters.keras.layout import Layer
from exporters.models.isolation import seeded
from exporters.models.step import TrainStep
from host.home import signing_key
from host.packager import (
    binding,
    buffers,
    choosing,
    components,
    contents,
    domain,
    dp_sgd,
    hidden_state,
    lengths,
    param_groups,
    probe,
    rounding,
    shortening,
    traceability,
    verification,
    weights,
)
from host.packager.contents import Files
from host.packager.spec import Analysis, BundleSpec
from host.packager.totals import Totals


def _analyse(spec: BundleSpec) -> Analysis:
    # 1. Resolve. Needs the train config. Promises a trainer, with a loss and an optimizer that torch can build.
    config = components.resolve(spec)
    trainer = config.trainer

    def step_for(features: domain.Features) -> TrainStep:
        # 2. Bind. Needs the trainer's transforms. Promises a copy of the model that runs on the features, with no lazy
        # layer left, and the kind of each of its layers.
        bound = binding.bind(replace(spec, features=features), config)
        layers.update(probe.layers_of(bound.step))

        # 3. Load. Needs the layers' shapes and kinds. Promises that the copy holds the starting weights.
        if spec.weights:
            weights.load_weights(bound.step.network, layers, spec.weights)

        # 4. Choose the objective. Needs the bound model. Promises a step that gives one loss, and its labels.
        return choosing.choose(spec, config, bound)

    # Those three passes are repeated if the usual synthetic inputs do not suit the model.
    layers: dict[str, Layer] = {}
    step = domain.suited_step(spec.features, spec.model, step_for, trainer.batch_size)
    domain.check_places(step)

    # 5. Classify the tensors. Needs a step that runs. Promises that frozen tensors never change, and that every buffer
    # which carries something from step to step is in the `state_dict`, and that each parameter is in one group.
    if spec.frozen:
        buffers.freeze(step, spec.frozen)
    plan = buffers.classify(step, spec.local, spec.shared)
    step = param_groups.assign(plan.step, config.groups)

    # 6. Look for what a trace would lose. Needs that `state_dict`. Promises that no result depends on any other state,
    # and names any obstacle that PyTorch can train through but a program cannot.
    hidden_state.check_unread(step)
    randomness = traceability.find_randomness(step, trainer.batch_size)
    hidden_state.check_independent_steps(step, may_vary=randomness is not None)
    step, packing = traceability.settle_packing(step)
    obstacles = [each for each in (randomness, packing) if each]
    step = replace(step, allows_stand_ins=not any(each.defeats_stand_ins for each in obstacles))

    # 7. Check privacy. Needs the tensors that a step writes to. Promises that DP-SGD gets a gradient for each example,
    # that no upload holds examples unless the job allows it, and that no noise falls on running statistics.
    if spec.is_dp_sgd:
        dp_sgd.check(step, plan.writes.written - step.network.caches, trainer)
    buffers.check_uploads(plan, is_noised=config.is_noised, resumed=spec.resumed_uploads)

    # 8. Size the batch. Needs the step. Promises that PyTorch can train on `min_batch` rows, that they fit a batch,
    # and that it can train on the least of each free length.
    min_batch = probe.shortest_batch(step)
    if min_batch > trainer.batch_size:
        raise ConfigError(
            "PyTorch cannot train this model on one row (has it a BatchNorm?); set batch_size to 2 or more"
        )
    step = replace(step, lengths=lengths.find_ranges(step, min_batch))

    return Analysis(
        step=step,
        labels={name: binding.stored_label(each, spec, step.network.features) for name, each in step.labels.items()},
        lr=trainer.lr,
        min_batch=min_batch,
        batch_size=trainer.batch_size,
        layers=layers,
        reads_predictions=config.reads_predictions or config.has_own_executor,
        may_change=plan.changing,
        obstacle=obstacles[0].problem if obstacles else None,
        is_noised=config.is_noised,
    )


def package(
    spec: BundleSpec,
    out: Path | Callable[[Manifest], Path],
    engines: Sequence[str] = ("onnx",),
    key: Ed25519PrivateKey | None = None,
) -> Bundle:
    """Write a bundle to `out`, signed with `key` or else with the user's own.

    `out` may be a function that chooses the path from the draft's manifest. A draft lacks only the self-test.
    """
    with seeded(spec.seed):
        analysis = shortening.analysed(spec, _analyse)

        # 9. Round. Needs the tensors that never change. Promises that they have the values that the bundle stores.
        # The user's module is let go first, since rounding would copy all the memory that is still shared with it.
        spec = replace(spec, model=analysis.step.network.module)
        analysis = _rounded(spec, analysis)

        # 10. Compile. Needs a step with no obstacle. Promises the manifest, and programs for each engine which, if the
        # job has a budget of memory, have been measured within it.
        key = key or signing_key()
        manifest, files, reference = contents.compiled(spec, analysis, engines, partial(_draft, key=key))

        # 11. Verify. Needs the programs, as a draft bundle. Promises that each trains as PyTorch does and scores as the
        # host does, on real examples too if the job has any, and a self-test by which a device can tell the same. The
        # same bundle, if it was written before, only repeats its self-test.
        batches = _real_batches(spec, spec.examples(manifest), manifest) if spec.examples else []
        signed = as_written(manifest, files, key)
        path = out if isinstance(out, Path) else out(signed)
        if earlier := verification.find_verified(path, signed, reference, batches):
            return earlier
        with _draft(manifest, files, key) as draft:
            self_test = verification.verify(draft, reference, batches)
            if manifest.score:
                self_test = self_test.replace(score=Totals(spec, manifest).verify(draft))

    # 12. Sign. Needs the self-test. Promises a whole bundle at the path.
    return _sign(path, manifest, files, self_test, key)


def package_uncompiled(spec: BundleSpec, path: Path, key: Ed25519PrivateKey) -> Bundle:
    """Write a bundle with no programs. No device can run it, but it describes a run on the torch engine."""
    with seeded(spec.seed):
        analysis = _rounded(spec, shortening.analysed(spec, _analyse))
        manifest, files = contents.uncompiled(spec, analysis)
        self_test = SelfTest(cases=())
        # This self-test only shows a changed model on a resume, so a model that refuses synthetic inputs goes without.
        with _draft(manifest, files, key) as draft, suppress(CompileError):
            self_test = verification.ReferenceCheck(TorchModel(draft, analysis.step), draft).self_test()
    return _sign(path, manifest, files, self_test, key)


def train_step_of(spec: BundleSpec) -> TrainStep:
    """Return the step that a bundle of `spec` holds, for PyTorch itself to run."""
    with seeded(spec.seed):
        return _rounded(spec, shortening.analysed(spec, _analyse)).step


def _rounded(spec: BundleSpec, analysis: Analysis) -> Analysis:
    if spec.frozen_dtype:
        gc.collect()  # A module that refers to itself keeps its share of the weights until then.
    network = rounding.store_narrowly(analysis.step.network, analysis.may_change, spec.frozen_dtype)
    return analysis._replace(step=replace(analysis.step, network=network))


def _real_batches(spec: BundleSpec, examples: Dataset, manifest: Manifest) -> list[Batch]:
    """Return the examples in batches, as the model gets them."""
    trainer, ctx = components.resolve(spec).trainer, Context({ContextKey.RANDOMNESS: SeededRandomness(0)})
    batches = (each for each in examples.batches(manifest.train.max_batch) if rows_in(each) >= manifest.train.min_batch)
    return [trainer.prepare(batch, ctx, Signal()) for batch in batches]


@contextmanager
def _draft(manifest: Manifest, files: Files, key: Ed25519PrivateKey) -> Iterator[Bundle]:
    with tempfile.TemporaryDirectory(prefix="edge-sdk-", ignore_cleanup_errors=True) as folder:
        write_bundle(Path(folder, "draft.edge"), manifest, files, key)
        yield Bundle(Path(folder, "draft.edge"))


def _sign(path: Path, manifest: Manifest, files: Files, self_test: SelfTest, key: Ed25519PrivateKey) -> Bundle:
    write_bundle(path, manifest, files | {SELF_TEST: self_test.model_dump_json().encode()}, key)
    return Bundle(path)
