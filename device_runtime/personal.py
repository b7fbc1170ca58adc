"""A job's model in one person's hands: to fine-tune, to score and to predict with. Nothing here reaches a network."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np

from device_runtime import tensors
from device_runtime.bundle import BUNDLE, MODEL
from device_runtime.bundle.archive import Bundle, read_state_dict
from device_runtime.components import components_of, find_trainer
from device_runtime.components.evaluator import evaluate, local_context
from device_runtime.config.arguments import number, whole_number, wrong
from device_runtime.data.device_data import DeviceData, data_fitter, fit_inputs, with_own_lengths
from device_runtime.data.examples import ArrayDataset
from device_runtime.engines.compiled import CompiledModel
from device_runtime.engines.self_test import run_self_test
from device_runtime.errors import BundleError, DataError, EdgeError
from device_runtime.files import replacing, write_atomically
from device_runtime.interfaces import Context, Dataset, Signal
from device_runtime.metrics.scorecard import Scorecard
from device_runtime.randomness import Randomness, SeededRandomness
from device_runtime.tensors import Array, Tensors, is_finite, matching


class PersonalModel:
    """One person's model, from `Device.personalize` or `load`. It never changes: fine-tuning returns another.

    A model shares its programs with those that are tuned from it, so use them from one thread at a time.
    """

    def __init__(
        self, model: CompiledModel, weights: Tensors, components: Mapping[str, type], version: int | None = None
    ) -> None:
        self._model, self._components = model, components
        self.version = version
        """The version of the shared model that this one came from, or None if it was loaded from a folder."""
        self._weights = {spec.name: weights[spec.name] for spec in model.manifest.weights if spec.kind != "frozen"}
        self._config = components_of(model.bundle, components)
        self._trainer = find_trainer(self._config)

    @classmethod
    def load(cls, folder: str | PathLike[str], *, components: Mapping[str, type] | None = None) -> Self:
        """Open what `save` wrote, or the last model in a run's folder. `components` are as for `Device`."""
        if Path(folder).is_file():
            raise EdgeError(f"{folder} is a file; give the folder that holds {BUNDLE} and {MODEL}")
        bundle = Bundle(Path(folder, BUNDLE))
        if not Path(folder, MODEL).exists():
            raise EdgeError(
                f"{folder} has no {MODEL}, which a run writes when it stops; let it stop or resume it, or take its "
                "last version with `edge-sdk export`"
            )
        weights = read_state_dict(Path(folder, MODEL), bundle, EdgeError, whose="its bundle's", fix="save it again")
        run_self_test(model := CompiledModel(bundle))
        return cls(model, weights, components or {})

    @property
    def classes(self) -> tuple[str, ...] | None:
        """The text of each class number, where labels are text."""
        return self._model.manifest.classes

    @property
    def weights(self) -> Tensors:
        """A copy of the tensors, under every `state_dict` name."""
        state = tensors.without_loss(self._model.bundle.state_dict(self._weights))
        return {name: array.copy() for name, array in state.items()}

    def fine_tune(
        self,
        data: DeviceData,
        *,
        epochs: int = 1,
        lr: float | None = None,
        only: str | Sequence[str] = (),
        seed: int | None = None,
    ) -> Self:
        """Return the model after `epochs` of the job's training step on `data`, by default at the job's learning rate.

        `only` has globs of the tensors that may change, such as a head's name. A `seed` makes the result repeatable.

        Tensors outside `only` are put back after every step, so leaving them out saves no time, and their gradients
        still count towards `max_grad_norm`.
        """
        epochs, trainer, fixed = whole_number("epochs", epochs, 0), self._trainer, self._fixed_tensors(only)
        lr = trainer.lr if lr is None else number("lr", lr, 0)
        if not epochs:
            return self
        randomness = Randomness() if seed is None else SeededRandomness(whole_number("seed", seed, 0))
        ctx, draws = self._context("train", randomness), randomness.generator("train")
        dataset, training = self._dataset(data, "train", ctx), self._model.train(self._weights, lr, draws)
        if (size := dataset.size()) < (least := self._model.manifest.train.min_batch):
            raise DataError(f"data has too few examples, {size}, where a step of this model needs {least}; gather more")
        for _ in range(epochs):
            for rows in dataset.batches(trainer.batch_size, draws if trainer.shuffle else None):
                training.step(trainer.prepare(rows, ctx, Signal()))
                training.rewind(fixed)
            training.flush()
            training.rewind(fixed)
        weights = training.weights()
        if not all(is_finite(array) for array in weights.values() if array.dtype.kind == "f"):
            raise EdgeError(f"fine-tuning at lr={lr:g} took the model to NaN or infinity; try a lower one")
        return type(self)(self._model, weights, self._components, self.version)

    def predict(self, x: Any) -> Array | list[Array]:
        """The model's output for each row of `x`: an array, or a dict of arrays if it has several inputs.

        The job's transforms apply, as they do in evaluation. Each sequence is run by itself, so that no other's
        length can change its output. Where that has a free length too, the result is a list.
        """
        manifest, trainer, ctx = self._model.manifest, self._trainer, self._context("evaluate")
        if not manifest.predicts:
            raise EdgeError("this job's objective gives no prediction; save the model, and run `edge-sdk export` on it")
        if manifest.summarised:
            raise EdgeError(
                "this job gives no prediction, to keep within device.max_memory; "
                "save the model, and run `edge-sdk export` on it"
            )
        outputs, is_free = [], any(feature.length for feature in manifest.features.values())
        for rows in ArrayDataset(fit_inputs(x, manifest)).batches(1 if is_free else manifest.evaluate.max_batch):
            batch = trainer.prepare(rows, ctx, Signal())
            predictions = self._model.evaluate(self._weights, batch).predictions
            outputs.append(np.array(trainer.conclude(batch, predictions, ctx, Signal()).get_predictions()))
        shapes = (slot.shape_for(1) for slot in manifest.evaluate.outputs if slot.role == "prediction")
        return [output for (output,) in outputs] if any(-1 in each for each in shapes) else np.concatenate(outputs)

    def evaluate(self, data: DeviceData) -> dict[str, float]:
        """The bundle's metrics on every row of `data`, or on the `test` dataset of a DataSource."""
        manifest, dataset = self._model.manifest, self._dataset(data, "test", self._context("evaluate"))
        scorecard = Scorecard.of(manifest, manifest.metrics, self._components)
        return evaluate(self._model, self._weights, dataset, self._config, scorecard)

    def save(self, folder: str | PathLike[str]) -> None:
        """Write it for `load`, or for `edge-sdk export`. It has learnt from the data, so only its owner may read it."""
        folder, bundle = Path(folder), self._model.bundle
        if strays := {path.name for path in folder.glob("[!.]*")} - {BUNDLE, MODEL}:
            raise EdgeError(f"{folder} holds other files, such as {min(strays)}; save the model in a folder of its own")
        if not (folder / BUNDLE).exists():
            with replacing(folder / BUNDLE) as copy:
                bundle.write_to(copy)
        elif not _is_same(folder / BUNDLE, bundle):
            raise EdgeError(f"{folder} holds a model of another job; remove it, or choose another folder")
        write_atomically(folder / MODEL, bundle.model_file(self._weights), private=True)

    def _fixed_tensors(self, only: str | Sequence[str]) -> set[str]:
        """Return the names of the tensors that a step would change, but that `only` leaves out."""
        globs = [only] if isinstance(only, str) else only
        if not (isinstance(globs, Sequence) and all(isinstance(glob, str) for glob in globs)):
            raise wrong("only", "a glob of `state_dict` names, or a list of them", only)
        if not globs:
            return set()
        specs = self._model.manifest.weights
        owners = {name: spec.name for spec in specs if spec.kind != "frozen" for name in (spec.name, *spec.aliases)}
        free = matching(globs, owners, "only", EdgeError)
        return self._weights.keys() - {owners[name] for name in free}

    def _dataset(self, data: DeviceData, kind: str, ctx: Context) -> Dataset:
        source = data_fitter(data)(self._model.manifest)
        return with_own_lengths(source, self._model.manifest).get_dataset(kind if source is data else "train", ctx)

    def _context(self, task: str, randomness: Randomness | None = None) -> Context:
        return local_context(self._model, self._config, task, randomness)


def _is_same(path: Path, bundle: Bundle) -> bool:
    try:
        return Bundle(path).signed_digest == bundle.signed_digest
    except BundleError:
        return False
