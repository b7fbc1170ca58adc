import weakref
from types import SimpleNamespace

import numpy as np
import pytest

from device_runtime.specs import Weight
from host.aggregation.layout import InvalidUpdate, Validator
from host.aggregation.mean import Mean
from host.aggregation.server_update import Diverged, ServerUpdate
from host.settings import Federation

SPECS = (
    Weight(name="w", shape=(2,), dtype="float32", kind="shared"),
    Weight(name="variance", shape=(), dtype="float32", kind="buffer", non_negative=True),
    Weight(name="count", shape=(), dtype="int64", kind="buffer"),
    Weight(name="base", shape=(1,), dtype="float32", kind="frozen"),
)
WEIGHTS = {"w": np.float32([1, 2]), "variance": np.array(1, np.float32), "count": np.array(7)}


def update(w=(0, 0), variance=0):
    return {"w": np.float32(w), "variance": np.array(variance, np.float32)}


def fold(mean, *contributions):
    partial = mean.init()
    for tensors, examples in contributions:
        partial = mean.add(partial, tensors, examples)
    return partial


def step(*contributions, lr=1.0):
    plain = ServerUpdate.of(
        Federation(server_optimizer={"lr": lr}), SimpleNamespace(weights=SPECS, uploads=SPECS), None
    )
    return plain.apply(0, WEIGHTS, Mean().finish(fold(Mean(), *contributions)), {})[0]


@pytest.mark.parametrize(("by_examples", "expected"), [(True, 3), (False, 2)])
def test_the_mean_is_by_examples_unless_told_otherwise(by_examples, expected):
    mean = Mean(by_examples)
    assert mean.finish(fold(mean, (update(variance=0), 1), (update(variance=4), 3)))["variance"] == expected


def test_merged_sums_give_numpys_weighted_average():
    rng, mean = np.random.default_rng(0), Mean()
    parts = [(update(rng.normal(size=2)), int(rng.integers(1, 50))) for _ in range(9)]
    total = mean.init()
    for group in ([], parts[:4], [], parts[4:]):
        total = mean.merge(total, fold(mean, *group))
    expected = np.average([np.float64(u["w"]) for u, _ in parts], axis=0, weights=[n for _, n in parts])
    np.testing.assert_allclose(mean.finish(total)["w"], expected, rtol=1e-14)


@pytest.mark.parametrize("by_examples", [True, False])
@pytest.mark.parametrize("counts", [[7, 7, 7, 7], [0, 3, 3, 50], [None, 9, 0, 2]])
def test_a_share_folded_at_once_is_the_weighted_sum(by_examples, counts):
    diffs = np.random.default_rng(0).normal(size=(4, 130, 300)).astype(np.float32).transpose(0, 2, 1)
    scales, untouched = [0.5, 0.5, 1 / 3, 1], diffs.copy()
    total = Mean(by_examples).fold(({"w": diff}, *rest) for diff, *rest in zip(diffs, counts, scales, strict=True))
    weights = [count if by_examples and count is not None else 1 for count in counts]
    assert total.weight == sum(weights)
    np.testing.assert_allclose(total.totals["w"], np.tensordot(np.multiply(weights, scales), diffs, 1), atol=1e-13)
    np.testing.assert_array_equal(diffs, untouched)


def test_folding_drops_each_update_before_asking_for_the_next():
    def contributions():
        for _ in range(3):
            made = [update([1, 1])]
            reference = weakref.ref(made[0]["w"])
            yield made.pop(), 2, 1.0
            assert reference() is None

    assert Mean().fold(contributions()).totals["w"].tolist() == [6, 6]
    assert Mean().finish(Mean().fold([(update([1, 1]), 0, 1.0)])) == {}


def test_the_sum_keeps_what_float32_would_lose():
    total = fold(Mean(), (update([2**25, 3e38]), 1), (update([1, 3e38]), 1), (update([-(2**25), 3e38]), 1))
    np.testing.assert_allclose(Mean().finish(total)["w"], [1 / 3, 3e38], rtol=1e-7)


def test_an_update_is_neither_changed_nor_kept():
    first = update([1, 1])
    total = fold(Mean(), (first, 1), (update([5, 5]), 1))
    assert first["w"].tolist() == [1, 1]
    reference = weakref.ref(first.pop("w"))
    assert reference() is None and total.weight == 2


def test_buffers_bypass_the_server_optimizer_and_integers_stay():
    moved = step((update([2, -2], variance=2), 1), lr=0.5)
    assert {name: (tensor.tolist(), tensor.dtype) for name, tensor in moved.items()} == {
        "w": ([2, 1], np.float32),
        "variance": (3, np.float32),
        "count": (7, np.int64),
    }
    assert WEIGHTS["w"].tolist() == [1, 2]


def test_only_a_variance_is_kept_from_going_negative():
    moved = step((update([-5, -5], variance=-5), 1))
    assert (moved["w"].tolist(), moved["variance"]) == ([-4, -3], 0)


def test_a_round_with_no_examples_changes_nothing():
    np.testing.assert_equal(step((update([9, 9]), 0), (update([9, 9]), 0)), WEIGHTS)


@pytest.mark.filterwarnings("error")
def test_a_version_that_overflows_is_refused():
    with pytest.raises(Diverged, match="'w' to infinity"):
        step((update([3e38, 0]), 1), lr=2)


@pytest.mark.parametrize(
    ("tensors", "examples", "message"),
    [
        ({"w": np.float32([0, 0])}, 1, "lacks 'variance'"),
        (update() | {"count": np.array(1)}, 1, "has 'count'"),
        (update() | {"base": np.float32([0])}, 1, "has 'base'"),
        (update([0]), 1, r"is float32 \[1\], not float32 \[2\]"),
        (update() | {"w": np.zeros(2)}, 1, "is float64"),
        (update([0, np.nan]), 1, "'w' holds NaN"),
        (update(variance=-np.inf), None, "'variance' holds NaN or infinity"),
        (update(), 10**400, "more than the limit"),
    ],
)
def test_an_invalid_update_is_refused(tensors, examples, message):
    validator = Validator(SPECS)
    validator.check(update(), 1)
    with pytest.raises(InvalidUpdate, match=message):
        validator.check(tensors, examples)
