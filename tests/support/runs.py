"""Run folders whose weights have moved far from their start, made without the cost of training."""

import copy
import importlib
import shutil

import numpy as np
import safetensors.torch
import torch

from device_runtime.specs import Feature
from tests.support.compiling import compile_model, train_config

MSE = train_config(loss=("MSELoss", {}))


def make_run(folder, model, inputs, config=MSE, bundle=None, **spec):
    """Gives the model with the run's weights. `inputs` is from each feature's name to what makes a batch of it."""
    batch = {name: make(8) for name, make in inputs.items()}
    features = {name: Feature(shape=x.shape[1:], dtype=str(x.numpy().dtype)) for name, x in batch.items()}
    folder.mkdir(exist_ok=True)
    shutil.copy((bundle or compile_model(model, features, config, **spec)).path, folder / "bundle.edge")
    trained = copy.deepcopy(model).train()
    with torch.no_grad():
        for parameter in (each for each in trained.parameters() if each.requires_grad):
            parameter += torch.randn_like(parameter) * (0.3 * parameter.abs().mean() + 0.02)
        for _ in range(10):
            trained(*batch.values())  # Moves BatchNorm's statistics.
    state = {name: tensor.clone() for name, tensor in trained.state_dict().items()}
    safetensors.torch.save_file(state, folder / "model.safetensors")
    return trained.eval()


def assert_predicts_as(model, result, inputs, rows=(1, 3, 33), tolerance=1e-4):
    session = importlib.import_module(f"device_runtime.engines.{result.format}").load(result.path.read_bytes())
    for count in rows:
        batch = [make(count) for make in inputs.values()]
        with torch.no_grad():
            expected = model(*batch).numpy()
        (given,) = session.run([x.numpy() for x in batch])
        scale = np.abs(expected[np.isfinite(expected)]).max()
        np.testing.assert_allclose(given, expected, rtol=0, atol=tolerance * scale, equal_nan=False)
