"""Server optimizers, against torch.optim and the paper."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pydantic import ValidationError

from device_runtime import tensors
from device_runtime.config.plugins import PluginFailed
from device_runtime.errors import EdgeError
from device_runtime.privacy.ftrl import DPFTRL
from device_runtime.randomness import SeededRandomness
from device_runtime.schema import explain
from device_runtime.specs import Weight
from edge_sdk import ServerOptimizer
from host.aggregation.server_update import Diverged, ServerUpdate
from host.settings import Federation, ServerOptimizerSettings

SHAPES = {"a/b.weight": (3, 4), "scale": (), "running_var": (2,)}
TRAINED = ("a/b.weight", "scale")
SPECS = [
    Weight(name=name, shape=shape, dtype="float32", kind="shared" if name in TRAINED else "buffer")
    for name, shape in SHAPES.items()
]
TORCH = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adagrad": torch.optim.Adagrad}


def drawn(seed, scale=1.0):
    draws = np.random.default_rng(seed)
    return {name: np.asarray(scale * draws.normal(size=shape), np.float32) for name, shape in SHAPES.items()}


START = drawn(0)
UPDATES = [drawn(seed, scale) for seed, scale in enumerate([0.1, 1, 0.01, 1e-4, 0, 0.3, 0.02, 0.1], 1)]


def play(settings, updates=UPDATES, own=None, guarantee=None):
    """The last weights and state. Between rounds the state goes through its stored form, to a new optimizer."""
    federation = Federation(devices_per_round=1, server_optimizer=settings)
    weights, state = START, {}
    for version, update in enumerate(updates):
        server = ServerUpdate.of(
            federation, SimpleNamespace(weights=SPECS, uploads=SPECS), guarantee, {"ServerOptimizer.own": own}
        )
        total = server.accumulator.add(server.accumulator.init(), update or START, 1 if update else 0)
        weights, state = server.apply(version, weights, *server.release(total, state, SeededRandomness(version)))
        state = tensors.decode(tensors.encode(state))
    return weights, state


def with_torch(make, schedule=None, updates=UPDATES):
    weights = {name: torch.tensor(START[name], dtype=torch.float64) for name in TRAINED}
    optimizer = make(weights.values())
    scheduler = schedule and schedule(optimizer)
    for update in updates:
        for name, weight in weights.items():
            weight.grad = -torch.tensor(update[name], dtype=torch.float64)
        optimizer.step()
        if scheduler:
            scheduler.step()
    return weights


def assert_trained_as(given, expected):
    for name in TRAINED:
        assert given[name].dtype == np.float32
        np.testing.assert_allclose(given[name], expected[name], rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("sgd", {"lr": 0.5, "weight_decay": 0.1}),
        ("sgd", {"lr": 1, "momentum": 0.9}),
        ("sgd", {"lr": 0.3, "momentum": 0.8, "dampening": 0.4}),
        ("sgd", {"lr": 0.3, "momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
        ("adam", {}),
        ("adam", {"lr": 0.1, "betas": (0.5, 0.6), "eps": 1e-3, "amsgrad": True}),
        ("adam", {"lr": 0.1, "betas": (0.0, 0.9), "weight_decay": 0.1}),
        ("adam", {"lr": 0.1, "weight_decay": 0.1, "decoupled_weight_decay": True}),
        ("adagrad", {}),
        ("adagrad", {"lr": 0.1, "lr_decay": 0.2, "initial_accumulator_value": 0.3, "eps": 0.01, "weight_decay": 0.1}),
    ],
)
def test_it_is_torchs_on_minus_the_update(kind, keys):
    assert_trained_as(play({"type": kind} | keys)[0], with_torch(lambda weights: TORCH[kind](weights, **keys)))


@pytest.mark.parametrize("keys", [{}, {"lr": 0.1, "betas": (0.5, 0.7), "eps": 0.05}])
def test_yogi_is_the_papers(keys):
    eta, (beta1, beta2), tau = keys.get("lr", 0.01), keys.get("betas", (0.9, 0.99)), keys.get("eps", 1e-3)
    expected = {}
    for name in TRAINED:
        x, m, v = START[name].astype(float), 0, tau**2
        for delta in (update[name].astype(float) for update in UPDATES):
            m = beta1 * m + (1 - beta1) * delta
            v = np.where(v > delta**2, v - (1 - beta2) * delta**2, v + (1 - beta2) * delta**2)
            x = expected[name] = x + eta * m / (v**0.5 + tau)
    assert_trained_as(play({"type": "yogi"} | keys)[0], expected)


def test_the_schedule_is_torchs():
    given, _ = play({"type": "adam", "lr": 0.1, "schedule": {"type": "cosine", "T_max": 8, "eta_min": 0.01}})
    expected = with_torch(
        lambda weights: torch.optim.Adam(weights, 0.1),
        lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8, 0.01),
    )
    assert_trained_as(given, expected)


@pytest.mark.parametrize("settings", ["adam", "adagrad", "yogi", {"lr": 3, "momentum": 0.9, "weight_decay": 0.1}])
def test_a_buffer_takes_the_update_whole_and_has_no_state(settings):
    weights, state = play(settings)
    expected = START["running_var"] + sum(update["running_var"] for update in UPDATES)
    np.testing.assert_allclose(weights["running_var"], expected, atol=1e-6)
    assert state and not any("running_var" in entry for entry in state)


def test_plain_averaging_has_no_state():
    assert play({"lr": 0.5})[1] == {}


def test_a_round_without_examples_takes_no_step():
    np.testing.assert_equal(play("adam", [UPDATES[0], None, UPDATES[1]]), play("adam", UPDATES[:2]))


def test_it_steps_on_the_noised_update_and_leaves_the_noises_state_alone():
    guarantee = DPFTRL(clip_norm=1, noise_multiplier=0.5, delta=1e-6, max_participations=1)
    plain = [play({}, UPDATES[:rounds], guarantee=guarantee) for rounds in range(4)]
    noised = [{name: plain[at + 1][0][name] - plain[at][0][name] for name in TRAINED} for at in range(3)]
    weights, state = play("adam", UPDATES[:3], guarantee=guarantee)
    assert_trained_as(weights, with_torch(torch.optim.Adam, updates=noised))
    np.testing.assert_equal({entry: state[entry] for entry in plain[3][1]}, plain[3][1])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"type": "adam", "momentum": 0.9}, "momentum belongs to type sgd, not adam"),
        ({"betas": [0.9, 0.99]}, "betas belongs to type adam or yogi, not sgd"),
        ({"type": "adam", "beta": 0.9}, "unknown key 'beta'; did you mean 'betas'?"),
        ({"type": "adam", "betas": [0.9, 1]}, "betas[1]: should be less than 1"),
        ({"type": "adam", "betas": 0.9}, "betas: should be a list of two numbers, as in [0.9, 0.99], not 0.9"),
        ({"type": "adam", "betas": [0.9]}, "betas: should be a list of two numbers"),
        ({"type": "Adam", "eps": 0.1}, "did you mean 'adam'?"),
        ({"type": "adam", "args": {"eps": 0.1}}, "args is for a type of your own"),
        ({"nesterov": True}, "nesterov needs a momentum"),
        ({"momentum": True}, "momentum: should be a valid number"),
        ({"type": ["adam"]}, "type: should be a valid string"),
        ({"schedule": "cosine"}, "schedule: type cosine needs T_max"),
    ],
)
def test_bad_settings_are_explained(keys, message):
    with pytest.raises(ValidationError) as caught:
        ServerOptimizerSettings(**keys)
    assert message in explain(caught.value)


def test_a_default_that_is_spelt_out_or_stored_is_the_same_optimizer():
    adam = ServerOptimizerSettings(type="adam")
    assert adam == ServerOptimizerSettings(type="adam", lr=1e-3, betas=[0.9, 0.999])
    assert adam == ServerOptimizerSettings.model_validate_json(adam.model_dump_json())
    assert ServerOptimizerSettings.model_validate_json('{"type": "sgd", "lr": 1.0}') == ServerOptimizerSettings()


def stepping(step):
    return type("Own", (ServerOptimizer,), {"step": staticmethod(step)})


def test_ones_own_gets_its_arguments_its_rate_and_its_state_back():
    class Counting(ServerOptimizer):
        def __init__(self, first):
            self.first = first

        def init(self, weight):
            return {"count": self.first}

        def step(self, weight, update, state, lr):
            return lr * update / state["count"], {"count": state["count"] + 1}

    schedule = {"type": "exponential", "gamma": 0.5}
    weights, _ = play({"type": "own", "lr": 2, "args": {"first": 3}, "schedule": schedule}, own=Counting)
    steps = [{name: 2 * 0.5**at * each[name] / (3 + at) for name in TRAINED} for at, each in enumerate(UPDATES)]
    assert_trained_as(weights, {name: START[name] + sum(step[name] for step in steps) for name in TRAINED})


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda weight, update, state, lr: state["missing"], r"test_optimizers.py, line \d+: KeyError: 'missing'"),
        (lambda weight, update, state, lr: np.add(weight, 1, out=weight), r"test_optimizers.py, line \d+: .*read-only"),
        (lambda weight, update, state, lr: update, r"Own.step\(\) returned one ndarray; return a pair"),
        (lambda weight, update, state, lr: (update[0], {}), r"float64 \[4\]; return .* shape, \[3, 4\]"),
        (lambda weight, update, state, lr: (update, None), "the state None; return a dict"),
        (lambda weight, update, state, lr: (update, {"a/b": 1}), "keys are identifiers"),
        (lambda weight, update, state, lr: (update, {"note": "text"}), "whose 'note' is <U4"),
        (lambda update: update, "Own: TypeError: .* takes 1 positional"),
    ],
)
def test_a_fault_of_ones_own_is_blamed_on_it(step, message):
    with pytest.raises(PluginFailed, match=f"^federation.server_optimizer: .*{message}"):
        play("own", own=stepping(step))


def test_a_state_that_is_not_finite_is_never_saved():
    with pytest.raises(Diverged):
        play("own", own=stepping(lambda weight, update, state, lr: (update, {"v": update / 0})))


@pytest.mark.parametrize(
    ("settings", "own", "message"),
    [
        ("owm", ServerOptimizer, "unknown type 'owm'; did you mean 'own'?"),
        ("own", dict, "dict is no ServerOptimizer; derive it from edge_sdk.ServerOptimizer"),
        ({"type": "own", "args": {"beta": 1}}, ServerOptimizer, "type own: unknown argument 'beta'"),
        ("own", ServerOptimizer, "a ServerOptimizer needs a step(weight, update, state, lr)"),
    ],
)
def test_a_type_that_cannot_serve_is_explained(settings, own, message):
    with pytest.raises(EdgeError, match=re.escape(message)):
        play(settings, own=own)
