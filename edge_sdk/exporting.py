"""A model for inference: `export`'s from a run folder, or `submit`'s from a bundle. No code of the user's is run."""

import logging
from collections.abc import Collection, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from device_runtime.bundle.archive import Bundle
from device_runtime.bundle.manifest import Slot
from device_runtime.columns import as_json, file_beside
from device_runtime.engines import ENGINES
from device_runtime.errors import EdgeError, suggest
from device_runtime.files import write_atomically
from device_runtime.narrow import frozen_dtype
from device_runtime.tensors import Tensors, without_loss
from edge_sdk.results import ExportResult
from exporters.formats import adapter, transforms, weights
from exporters.formats.transforms import Transforms, TransformStep
from host import figures
from host.reporting.pipeline import call, without_plugins
from host.store.names import MODEL
from host.store.reading import TrainedModel, read_trained, read_version

logger = logging.getLogger(__name__)

SUFFIXES = {
    "onnx": (".onnx",),
    "executorch": (".pte",),
    "pytorch": (".pt", ".pth"),
    "numpy": (".npz",),
    "keras": (".npz",),
    "peft": (),
}

_WORRYING_DRIFT = 0.05


def export_run(
    run: Path,
    out: Path,
    wanted: str,
    *,
    best: bool,
    version: int | None,
    int8: bool,
    max_batch: int | None,
    with_transforms: bool,
    skip: Sequence[str],
) -> ExportResult:
    kind = _format(wanted, int8=int8, max_batch=max_batch)
    if skip and kind != "keras":
        raise EdgeError(f"skip is for keras, since {kind} holds every layer as PyTorch has it; leave it out")
    if kind == "peft":
        _check_folder(out)
    else:
        _check_destination(out, kind)
    trained = _read(run, best=best, version=version)
    if trained.damage:
        logger.warning(f"In {run}, {trained.damage}")
    bundle, state = trained.bundle, trained.state
    steps = _transforms_of(bundle, trained.job.plugins if trained.job else ())
    included, left_out = (steps, Transforms()) if with_transforms and kind in ENGINES else (Transforms(), steps)
    facts: dict[str, Any] = {}
    files: dict[Path, bytes] = {}
    metadata: dict[str, str] = {"seeded_noise": trained.seeded_noise} if trained.seeded_noise else {}
    if kind in ENGINES:
        _refuse_plugins(included, run)
        files[out], facts = _program(
            bundle, state, included, metadata, kind, int8=int8, max_batch=max_batch and int(max_batch)
        )
    elif kind == "keras":
        files[out] = weights.as_keras(without_loss(state), bundle, skip, metadata)
    elif kind == "peft":
        files = {out / name: content for name, content in _adapter(bundle, run).files(state, metadata).items()}
    else:
        files[out] = (weights.as_pytorch if kind == "pytorch" else weights.as_numpy)(without_loss(state), metadata)
    if left_out.pre and with_transforms:
        logger.warning(
            f"A file of weights holds no transforms, so an app must apply: {_in_words(left_out.pre)}. "
            f"For a file that takes raw inputs, export {' or '.join(ENGINES)}"
        )
    if untrained := [name for name, start in without_loss(bundle.local).items() if np.array_equal(state[name], start)]:
        logger.warning(
            f"The model has {figures.count(len(untrained), 'local tensor')}, such as {min(untrained)!r}, at starting "
            "values, since devices never send theirs; export a model that a device has saved, or fine-tune this one"
        )
    if kind == "keras" and out.suffix.lower() in (".keras", ".h5"):
        logger.warning(f"{out} is an npz file, whatever its name; open it with numpy.load, not with Keras")
    for path, content in files.items():
        write_atomically(path, content)
    if encodings := bundle.manifest.encodings:
        write_atomically(file_beside(out), as_json(encodings).encode())
        facts["encoding"] = file_beside(out)
    return ExportResult(
        out,
        kind,
        sum(map(len, files.values())),
        bundle.manifest.all_classes,
        pre_transforms=_in_words(left_out.pre),
        post_transforms=_in_words(left_out.post),
        transforms=_in_words([*included.pre, *included.post]),
        version=trained.version,
        seeded_noise=trained.seeded_noise,
        **facts,
    )


def inference_graph_of(bundle: Bundle, key: Ed25519PrivateKey, plugins: Collection[str]) -> bytes:
    """Return the job's signed inference graph, or raise an EdgeError that says why it can have none.

    `plugins` names the component types that the job's own code registers.
    """
    from exporters.formats.templates import as_inference_graph

    steps = _transforms_of(bundle, plugins)
    if own := _own_code_in(steps):
        raise EdgeError(
            f"the job's model is scored through {own}, which is code of your own that no inference graph can hold; "
            "move that code into the model's `forward`"
        )
    return as_inference_graph(bundle, steps, key)


def _read(run: Path, *, best: bool, version: int | None) -> TrainedModel:
    if version is None:
        return read_trained(run, best=best)
    if best:
        raise EdgeError("best and version each choose the version to export; leave one out")
    if isinstance(version, bool) or not isinstance(version, Integral) or version < 0:
        raise EdgeError(f"version should be a whole number from 0, not {version!r:.60}")
    return read_version(run, int(version))


def _transforms_of(bundle: Bundle, plugins: Collection[str]) -> Transforms:
    train_config = bundle.train_config
    return transforms.load(bundle) or Transforms.of(train_config, without_plugins(train_config), plugins)


def _own_code_in(steps: Transforms) -> str | None:
    return _in_words([step for step in (*steps.pre, *steps.post) if step.is_own])


def _refuse_plugins(included: Transforms, run: Path) -> None:
    if own := _own_code_in(included):
        raise EdgeError(
            f"the run in {run} was scored through {own}, which is code of your own that no export can hold; pass "
            "--no-transforms (in Python, transforms=False) for the model alone, and apply all of its transforms in "
            "your app. Or move that code into the model's `forward`, and train again"
        )


def _in_words(steps: Sequence[TransformStep]) -> str | None:
    return ", then ".join(call(step.type, step.args) for step in steps) or None


def _format(wanted: str, *, int8: bool, max_batch: int | None) -> str:
    kind = str(wanted).strip().lower()
    if kind not in SUFFIXES:
        raise EdgeError(f"format: unknown format {wanted!r:.60}; {suggest(kind, SUFFIXES)}")
    if int8 and kind not in ENGINES:
        raise EdgeError(
            f"int8 needs a program that scales the weights back, and {kind} holds weights alone, for your own "
            f"float model; leave int8 out, or export {' or '.join(ENGINES)}"
        )
    if max_batch is not None and kind != "executorch":
        raise EdgeError(f"max-batch is for executorch, since {kind} takes a batch of any size; leave it out")
    if max_batch is not None and (isinstance(max_batch, bool) or not isinstance(max_batch, Integral) or max_batch < 1):
        raise EdgeError(f"max-batch should be a whole number from 1, not {max_batch!r:.60}")
    return kind


def _check_destination(out: Path, kind: str) -> None:
    suffix = SUFFIXES[kind][0]
    try:
        is_folder, exists = out.is_dir(), out.exists()
    except OSError as error:
        raise EdgeError(f"cannot write {out}: {error.strerror}; choose another path") from error
    if is_folder:
        raise EdgeError(f"{out} is a folder; name the file itself, such as {out / f'model{suffix}'}")
    if exists and not (out.is_file() and out.suffix.lower() in SUFFIXES[kind]):
        raise EdgeError(f"{out} exists and is not named like this format, so it was left alone; use a {suffix} name")
    if exists and suffix == ".npz" and weights.is_foreign_npz(out):
        raise EdgeError(f"{out} holds arrays that are not an earlier export, so it was left alone; use another name")


def _check_folder(out: Path) -> None:
    """Refuse a folder of other things. Beside a model's own files, an adapter would be loaded with it ever after."""
    try:
        names = {path.name for path in out.iterdir()} if out.exists() else set()
    except OSError as error:
        raise EdgeError(f"cannot write an adapter's files into {out}: {error.strerror}; name a new folder") from error
    if names and not names & {adapter.CONFIG, adapter.WEIGHTS}:
        raise EdgeError(f"{out} holds files that are not an adapter, so it was left alone; name a new folder")


def _adapter(bundle: Bundle, run: Path) -> adapter.Adapter:
    found = adapter.load(bundle)
    if found.left_out:
        logger.warning(
            f"The adapter lacks {figures.count(len(found.left_out), 'trained tensor')}, such as {found.left_out[0]!r}, "
            "from outside PEFT's part of the model; for all of it, export --format pytorch"
        )
    if dtype := frozen_dtype(bundle.manifest.weights):
        logger.warning(
            f"The adapter was trained on a base model that was rounded to {dtype}, so on the original it predicts "
            f"differently. For the run's own base, load_state_dict from {run / MODEL}, or from --format pytorch"
        )
    return found


def _program(
    bundle: Bundle,
    state: Tensors,
    included: Transforms,
    metadata: dict[str, str],
    engine: str,
    *,
    int8: bool,
    max_batch: int | None,
) -> tuple[bytes, dict[str, Any]]:
    from exporters.formats.programs import as_program

    program = as_program(bundle, state, included, metadata, engine, int8=int8, max_batch=max_batch)
    if draws := [slot.name for slot in program.inputs if slot.role == "random"]:
        logger.warning(f"The model stays random in eval mode, so give {', '.join(draws)} uniform draws from [0, 1)")
    if program.drift and (error := program.drift["error"]) and error > _WORRYING_DRIFT:
        logger.warning(f"int8 moves the predictions by {figures.percent(error)}; score the file on your own data")
    ranges, named = bundle.manifest.evaluate.lengths, {size for slot in program.inputs for size in slot.shape}
    return program.content, {
        "inputs": _described(*program.inputs),
        "outputs": _described(*program.outputs),
        "max_batch": program.max_batch,
        "lengths": {name: (each.min, each.max) for name, each in ranges.items() if name in named} or None,
        "checked_batches": program.checked_batches,
        "drift": program.drift,
    }


def _described(*slots: Slot) -> dict[str, dict[str, Any]]:
    return {slot.name: {"shape": list(slot.shape), "dtype": slot.dtype} for slot in slots}
