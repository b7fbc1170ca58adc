"""The rules that need every update, against NumPy and SciPy."""

import os
import shutil
import tracemalloc
from io import FileIO
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import trim_mean

from device_runtime.config.plugins import PluginFailed
from device_runtime.errors import EdgeError
from device_runtime.privacy.central import CentralDP
from device_runtime.privacy.local import LocalDP
from device_runtime.specs import Weight
from edge_sdk import Aggregator
from host.aggregation import robust
from host.aggregation.robust import UpdateSpool
from host.aggregation.server_update import accumulator_for
from host.settings import Federation

SHAPES = {"w": (4, 5), "b": (3,), "scalar": (), "void": (0, 2)}


def accumulator(settings, shapes=SHAPES, guarantee=None, own=None, cohort=10):
    weights = [Weight(name=name, shape=shape, dtype="float32", kind="shared") for name, shape in shapes.items()]
    federation = Federation(aggregator=settings, devices_per_round=cohort)
    return accumulator_for(federation, SimpleNamespace(uploads=weights), guarantee, {"Aggregator.own": own or object})


def as_update(row):
    return {"w": row[4:].reshape(4, 5), "scalar": row[3].reshape(()), "void": row[:0].reshape(0, 2), "b": row[:3]}


def total_of(rule, rows, scales=None):
    total = rule.init()
    for index, row in enumerate(rows):
        total = rule.add(total, as_update(row), 1 + 1000 * index, 1.0 if scales is None else scales[index])
    return total


def as_row(update):
    assert {name: tensor.shape for name, tensor in update.items()} == SHAPES
    return np.concatenate([update[name].ravel() for name in ("b", "scalar", "w")])


def aggregate(rule, rows, scales=None):
    return as_row(rule.finish(total_of(rule, rows, scales)))


def draw(count, seed=0):
    return np.random.default_rng(seed).normal(size=(count, 24)).astype(np.float32)


@pytest.mark.parametrize("values_at_a_time", [1, 50, robust.SLICE])
@pytest.mark.parametrize("count", [1, 2, 3, 9, 10, 100])
def test_the_rules_are_numpys_and_scipys_however_they_are_sliced(monkeypatch, count, values_at_a_time):
    monkeypatch.setattr(robust, "SLICE", values_at_a_time)
    rows = draw(count).round(1)  # So that there are ties.
    exact = rows.astype(np.float64)
    np.testing.assert_array_equal(aggregate(accumulator("median"), rows), np.median(exact, axis=0))
    for fraction in (0, 0.1, 0.29, 0.499):
        rule = accumulator({"type": "trimmed_mean", "fraction": fraction})
        np.testing.assert_allclose(aggregate(rule, rows), trim_mean(exact, fraction), rtol=0, atol=1e-14)


@pytest.mark.parametrize(("settings", "hostile"), [("median", 4), ({"type": "trimmed_mean", "fraction": 0.3}, 3)])
def test_as_many_hostile_updates_as_a_side_drops_cannot_leave_the_honest_range(settings, hostile):
    rows, rule = draw(10), accumulator(settings)
    rows[:hostile] = 3e38 * np.sign(draw(1, seed=1))
    result, honest = aggregate(rule, rows), rows[hostile:]
    assert ((honest.min(axis=0) <= result) & (result <= honest.max(axis=0))).all()
    rows[hostile] = rows[0]
    assert (np.abs(aggregate(rule, rows)) > 1e37).all()
    np.testing.assert_array_equal(aggregate(rule, rows[:2]), rows[0])  # Their sum is past float32.


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, lambda rows: np.average(rows, axis=0, weights=1 + 1000 * np.arange(7))),
        ({"weighting": "equal"}, lambda rows: rows.mean(axis=0)),
        ({"type": "median"}, lambda rows: np.median(rows, axis=0)),
        ({"type": "trimmed_mean"}, lambda rows: trim_mean(rows, 0.2)),
    ],
)
def test_an_update_is_bounded_as_one_vector_and_then_discounted_for_its_age(settings, expected):
    rows = draw(7) * np.float32([0, 0.1, 0.2, 1, 10, 1e30, 0.3])[:, None]
    scales, norms = 1 / np.sqrt(1 + np.arange(7) % 3), np.linalg.norm(rows.astype(np.float64), axis=1)
    bounded = rows * (2 / np.maximum(norms, 2) * scales)[:, None]
    result = aggregate(accumulator(settings | {"max_norm": 2}), rows, scales)
    np.testing.assert_allclose(result, expected(bounded), rtol=0, atol=1e-6)


@pytest.mark.parametrize(("max_norm", "expected"), [(0.5, 0.5), (50, 2)])
def test_max_norm_never_loosens_the_bound_that_the_hosts_noise_assumes(max_norm, expected):
    central = CentralDP(clip_norm=2, noise_multiplier=1)
    result = aggregate(accumulator({"max_norm": max_norm}, guarantee=central, cohort=1), 100 * draw(1))
    assert np.linalg.norm(result) == pytest.approx(expected, rel=1e-5)


def test_a_short_round_of_noised_updates_takes_a_shorter_step():
    rule = accumulator("median", guarantee=LocalDP(clip_norm=1, noise_multiplier=1), cohort=12)
    np.testing.assert_allclose(aggregate(rule, draw(3)), np.median(draw(3), axis=0) / 4)


@pytest.mark.parametrize("cut", [0, 1, 4, 7])
def test_merged_piles_are_the_pile_of_all(cut):
    rule, rows = accumulator("median"), draw(7)
    total = rule.merge(total_of(rule, rows[:cut]), total_of(rule, rows[cut:]))
    np.testing.assert_array_equal(total.columns(0, 24), rows)
    assert rule.finish(rule.merge(rule.init(), rule.init())) == {}


def test_memory_does_not_grow_with_the_cohort_and_the_file_has_no_name(tmp_path, monkeypatch):
    monkeypatch.setattr(robust, "SLICE", 100_000)
    rule, peaks = accumulator("median", {"w": (20_000,)}), []
    for count in (20, 320):
        updates = (({"w": np.full(20_000, index, np.float32)}, 1, 1.0) for index in range(count))
        tracemalloc.start()
        pile = rule.fold(updates, count, tmp_path)
        assert (rule.finish(pile)["w"] == (count - 1) / 2).all()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert os.fstat(pile.file.fileno()).st_size == count * 80_000
        assert os.name == "nt" or not list(tmp_path.iterdir())
    assert peaks[1] < 1.2 * peaks[0]
    file = pile.file
    del pile
    assert file.closed


def test_a_disk_that_is_too_small_is_refused_before_any_update_is_made(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=959))
    with pytest.raises(EdgeError, match=r"10 updates on disk, which takes 960 more bytes.*devices_per_round"):
        accumulator("median").fold(map(pytest.fail, ["an update was made"]), 10, tmp_path)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a disk that is always full")
def test_a_disk_that_fills_is_explained():
    pile = UpdateSpool(24, lambda: FileIO("/dev/full", "r+"))
    with pytest.raises(EdgeError, match=r"federation\.aggregator.*No space left"):
        pile.append(draw(1))
    assert pile.weight == 0


def test_a_fraction_that_drops_nothing_is_warned_of(caplog):
    accumulator("trimmed_mean", cohort=5)
    assert not caplog.text
    accumulator("trimmed_mean", cohort=4)
    assert "drops none of a round's 4 updates" in caplog.text


@pytest.mark.parametrize(("by_coordinate", "widths"), [(False, [24]), (True, [11, 11, 2])])
def test_a_rule_of_ones_own_gets_whole_updates_unless_it_asks_for_slices(monkeypatch, by_coordinate, widths):
    monkeypatch.setattr(robust, "SLICE", 50)
    seen = []

    class Scaled(Aggregator):
        def __init__(self, by: float):
            self.by, self.by_coordinate = by, by_coordinate

        def reduce(self, updates):
            seen.append(updates.shape)
            updates *= self.by
            return updates[3]

    rule = accumulator({"type": "own", "args": {"by": 2}}, own=Scaled)
    total = total_of(rule, draw(5))
    np.testing.assert_array_equal(as_row(rule.finish(total)), 2 * draw(5)[3])
    assert seen == [(5, width) for width in widths]
    np.testing.assert_array_equal(total.columns(0, 24), draw(5))


class Krum(Aggregator):
    def __init__(self, hostile):
        self.hostile = hostile

    def reduce(self, updates):
        neighbours = max(len(updates) - self.hostile - 2, 1)
        squares = [[np.square(one - other, dtype=float).sum() for other in updates] for one in updates]
        return updates[np.sort(squares)[:, : 1 + neighbours].sum(axis=1).argmin()]


def test_krum_as_a_rule_of_ones_own_picks_the_update_with_the_nearest_neighbours():
    rule = accumulator({"type": "own", "args": {"hostile": 2}}, own=Krum)
    rows = np.float32([50, 0, 2, 50, 3, 6, 4.5]).repeat(24).reshape(7, 24)
    assert aggregate(rule, rows).tolist() == [4.5] * 24  # Its three nearest give 10.75, and those of 3 give 12.25.


@pytest.mark.parametrize(
    ("reduce", "message"),
    [
        (lambda _, updates: 1 / 0, r"test_robust.py, line \d+: ZeroDivisionError"),
        (lambda _, updates: None, r"Mine.reduce gave None for updates of \[3, 24\]"),
        (lambda _, updates: updates.mean(axis=1), r"gave float32 \[3\] for"),
        (lambda _, updates: updates.mean(), "one number for each column"),
        (lambda _, updates: updates[0].astype(str), "one number for each column"),
        (lambda _, updates: updates[0] * np.nan, "NaN or infinity"),
        (Aggregator.reduce, "needs a reduce"),
    ],
)
def test_a_faulty_rule_is_blamed(reduce, message):
    with pytest.raises(PluginFailed, match=f"federation.aggregator: .*{message}"):
        aggregate(accumulator("own", own=type("Mine", (Aggregator,), {"reduce": reduce})), draw(3))
