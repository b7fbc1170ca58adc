"""A loss over many classes has a lowering of its own, which the usual tests' few classes never reach."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from device_runtime.engines import ENGINES
from exporters import ir
from exporters.lowering.cross_entropy import MANY_CLASSES
from exporters.tracing.rules import RULES
from tests.support.compiling import assert_trains_as_pytorch, below, normal, run_graph


@pytest.mark.slow
def test_a_vocabulary_at_every_place_needs_no_one_hot_rows():
    torch.manual_seed(0)
    bundle = assert_trains_as_pytorch(
        nn.Linear(3, MANY_CLASSES),
        normal(5, 3),
        label=below(4, 5),
        loss=("CrossEntropyLoss", {"ignore_index": 3}),
        torch_loss=lambda scores, y: F.cross_entropy(scores.flatten(0, 1), y.flatten(), ignore_index=3),
        lr=1.0,
    )
    assert "Range" not in bundle.manifest.operators["onnx"]["ai.onnx;18"]
    assert "aten::_log_softmax.out" not in bundle.manifest.operators["executorch"]["kernels"]
    assert "aten::_softmax.out" not in bundle.manifest.operators["executorch"]["kernels"]


@pytest.mark.parametrize("engine", ENGINES)
def test_weighted_classes_and_scores_whose_probability_underflows(engine):
    scores = torch.linspace(-200, 200, 4 * MANY_CLASSES).view(MANY_CLASSES, 4).t().contiguous()
    scores[:, 5] = -torch.inf
    labels, weights = torch.tensor([0, -100, MANY_CLASSES - 1, 60]), torch.linspace(1, 2, MANY_CLASSES)
    x, y = ir.placeholder("x", (ir.BATCH, MANY_CLASSES), "float32"), ir.placeholder("y", (ir.BATCH,), "int64")
    logs, settings = ir.scan("log_softmax", x, 1), (y, ir.constant(weights.numpy()), 1, -100)
    loss, total = RULES["nll_loss_forward"](logs, *settings)
    of_logs = RULES["nll_loss_backward"](ir.constant(1.0), logs, *settings, total)
    graph = ir.Graph((x, y), (loss, RULES["_log_softmax_backward_data"](of_logs, logs, 1, None)))
    given = run_graph(graph, engine, scores.numpy(), labels.numpy())
    expected = F.cross_entropy(scores.requires_grad_(), labels, weights)
    np.testing.assert_allclose(given[0], expected.item(), rtol=1e-6)
    np.testing.assert_allclose(given[1], torch.autograd.grad(expected, scores)[0], atol=1e-6)

    diverged = scores.detach().index_fill(1, torch.tensor(9), torch.nan)
    assert not np.isfinite(run_graph(graph, engine, diverged.numpy(), labels.numpy())[0])
