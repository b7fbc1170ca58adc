"""From updates to a released mean, against closed forms and dense matrices."""

import numpy as np
import pytest

from device_runtime.privacy.ftrl import coefficients
from device_runtime.privacy.mechanism import GRID
from device_runtime.privacy.modes import guarantee_of
from device_runtime.randomness import Randomness, SeededRandomness
from device_runtime.specs import Weight
from host.aggregation.server_update import ServerUpdate
from host.settings import Federation

SHAPES = {"w": (200, 200), "b": (7,), "scalar": ()}
COHORT, CLIP = 8, 0.3


class Described:
    weights = tuple(Weight(name=name, shape=shape, dtype="float32", kind="shared") for name, shape in SHAPES.items())
    uploads = weights


def server_for(mode, noise_multiplier=2.0):
    guarantee = guarantee_of(mode=mode, clip_norm=CLIP, noise_multiplier=noise_multiplier)
    return ServerUpdate.of(Federation(devices_per_round=COHORT), Described, guarantee)


def update(seed, norm):
    drawn = {name: np.random.default_rng(seed).normal(size=shape) for name, shape in SHAPES.items()}
    return {name: np.asarray(each * norm / np.linalg.norm(flat(drawn)), np.float32) for name, each in drawn.items()}


def flat(tensors):
    return np.concatenate([np.ravel(tensors[name]) for name in SHAPES], dtype=np.float64)


def released(server, contributions, seed=0):
    mean, _ = server.release(server.accumulator.fold(contributions), {}, SeededRandomness(seed))
    return flat(mean)


@pytest.mark.parametrize("mode", ["central", "ftrl"])
@pytest.mark.parametrize("survivors", [COHORT, COHORT // 2, 0])
def test_dropouts_change_neither_the_noise_nor_the_divisor(mode, survivors):
    server, each = server_for(mode), update(1, CLIP / 2)
    mean = released(server, [(each, None, 1.0)] * survivors)
    assert (mean - survivors * flat(each) / COHORT).std() == pytest.approx(2 * CLIP / COHORT, rel=0.015)
    np.testing.assert_allclose(mean - released(server, []), survivors * flat(each) / COHORT, atol=CLIP * GRID)


@pytest.mark.parametrize("mode", ["central", "ftrl"])
@pytest.mark.parametrize(("norm", "examples"), [(CLIP, 10), (CLIP, 10_000), (100, None), (1e18, None)])
@pytest.mark.parametrize("scale", [1.0, 0.5])
def test_one_update_among_stale_ones_moves_the_sum_by_the_clip_norm_at_most(mode, norm, examples, scale):
    server, stale = server_for(mode), [(update(seed, CLIP), 5, 0.1) for seed in range(3)]
    with_it = released(server, [(update(9, norm), examples, scale), *stale])
    moved = COHORT * (with_it - released(server, [(update(9, 0), examples, scale), *stale]))
    np.testing.assert_allclose(moved, flat(update(9, CLIP * scale)), atol=1.1 * CLIP * GRID)


def test_adding_one_by_one_clips_as_folding_does():
    mean = server_for("central").accumulator
    total = mean.add(mean.init(), update(0, 50), None)
    assert CLIP * (1 - 1e-6) < np.linalg.norm(flat(total.totals)) <= CLIP


def test_central_sums_lie_on_the_grid():
    steps = released(server_for("central"), [(update(0, 1), None, 0.7)]) * COHORT / (CLIP * GRID)
    np.testing.assert_allclose(steps, np.rint(steps), rtol=0, atol=1e-6)
    assert len(np.unique(np.rint(steps) % 16)) == 16


def test_correlated_noise_is_the_inverse_of_its_toeplitz_matrix_on_independent_draws():
    server, state, rounds, noises = server_for("ftrl"), {}, 12, []
    for step in range(rounds):
        before = {name: each.copy() for name, each in state.items()}
        mean, after = server.release(server.accumulator.init(), state, SeededRandomness(step))
        np.testing.assert_equal(state, before)
        state, noises = after, [*noises, flat(mean) * COHORT]
    lags = np.subtract.outer(np.arange(rounds), np.arange(rounds))
    draws = np.tril(coefficients(rounds)[lags]) @ noises
    first_rounds = [released(server, [], seed=step) * COHORT for step in range(rounds)]
    np.testing.assert_allclose(draws, first_rounds, atol=1e-12)
    np.testing.assert_allclose(np.cov(draws) / (2 * CLIP) ** 2, np.eye(rounds), atol=0.03)
    assert np.sum(noises, axis=0).var() < (2 * CLIP) ** 2 * rounds / 5


@pytest.mark.parametrize("mode", ["central", "ftrl"])
def test_every_tensor_has_noise_of_its_own_and_only_a_seed_repeats_it(mode):
    server = server_for(mode)
    first, second = (flat(server.release(server.accumulator.init(), {}, Randomness())[0]) for _ in range(2))
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.04
    seeded = released(server, [])
    assert len(np.unique([*seeded[:7], *seeded[-8:], 0])) == 16
    np.testing.assert_equal(seeded, released(server, []))


def test_a_secure_sum_without_noise_is_an_equal_mean_of_the_survivors():
    updates = [update(0, 0.1), update(1, 0.2)]
    mean = released(server_for("none", 0), zip(updates, (1, 1000), (1.0, 1.0), strict=True))
    np.testing.assert_allclose(mean, (flat(updates[0]) + flat(updates[1])) / 2)
