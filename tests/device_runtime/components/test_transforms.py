import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from device_runtime import Batch, ConfigError, Context, Signal
from device_runtime.components.transforms import Crop, Flip, Normalize, Rotate
from device_runtime.errors import DataError
from device_runtime.randomness import SeededRandomness


def images(*shape):
    pixels = np.random.default_rng(0).random(shape, np.float32)
    pixels.flags.writeable = False
    return pixels


def apply(transform, *parts, ctx=None, task="train"):
    ctx = ctx or Context(randomness=SeededRandomness(0), task_name=task)
    return transform.transform(Batch(*parts), ctx, Signal())


def test_a_quarter_turn_is_anticlockwise():
    assert apply(Rotate(90), np.array([[[1, 2], [3, 4]]])).get_input().tolist() == [[[2, 4], [1, 3]]]


@pytest.mark.parametrize(("angle", "turns"), [(0, 0), (90, 1), (180, 2), (-90, 3), (450.0, 1)])
def test_quarter_turns_of_a_square_are_exact(angle, turns):
    x = images(2, 3, 5, 5)
    assert np.array_equal(apply(Rotate(angle), x).get_input(), np.rot90(x, turns, (2, 3)))


@given(st.floats(-720, 720) | st.sampled_from([90, 180, 270, -60]), st.integers(2, 9), st.integers(2, 9))
def test_rotation_matches_scipy(angle, height, width):
    x = images(2, 3, height, width)
    rotated = apply(Rotate(angle), x).get_input()
    assert rotated.dtype == np.float32
    expected = ndimage.rotate(x, angle, axes=(2, 3), reshape=False, order=1, mode="grid-constant")
    np.testing.assert_allclose(rotated, expected, atol=1e-6)


@pytest.mark.parametrize("dtype", [np.int64, bool])
def test_masks_take_their_nearest_pixel(dtype):
    mask = (images(2, 7, 10) * 5).astype(np.int64).astype(dtype)
    rotated = apply(Rotate(37), images(2, 1, 7, 10), mask).get_label()
    expected = ndimage.rotate(mask.astype(int), 37, axes=(1, 2), reshape=False, order=0, mode="grid-constant")
    assert rotated.dtype == dtype
    assert np.array_equal(rotated, expected)


@pytest.mark.parametrize("transform", [Rotate(-60), Flip(), Flip("vertical"), Crop((3, 4), padding=1)])
def test_labels_and_predictions_follow_the_input_only_where_they_are_images(transform):
    x = images(16, 2, 5, 6)
    moved = apply(transform, x, x[:, 0], x[:, 1:])
    assert not np.array_equal(moved.get_input(), x)
    assert np.array_equal(moved.get_label(), moved.get_input()[:, 0])
    assert np.array_equal(moved.get_predictions(), moved.get_input()[:, 1:])

    age, label, scores = images(16, 3), np.arange(16), images(16, 4, 2)
    kept = apply(transform, {"age": age, "photo": x}, label, scores)
    assert np.array_equal(kept.get_input()["photo"], moved.get_input())
    assert kept.get_input()["age"] is age and kept.get_label() is label and kept.get_predictions() is scores


@pytest.mark.parametrize(("direction", "axis"), [("horizontal", 2), ("vertical", 1)])
def test_each_example_is_flipped_by_its_own_coin(direction, axis):
    x = images(1000, 2, 3)
    result = apply(Flip(direction, 0.25), x).get_input()
    flipped, kept = (result == np.flip(x, axis)).all((1, 2)), (result == x).all((1, 2))
    assert (flipped ^ kept).all()
    assert 200 < flipped.sum() < 300


def test_the_batches_of_a_task_get_different_draws():
    x, ctx = images(64, 2, 2), Context(randomness=SeededRandomness(0))
    assert not np.array_equal(apply(Flip(), x, ctx=ctx).get_input(), apply(Flip(), x, ctx=ctx).get_input())


def test_random_crops_are_all_the_windows_of_the_padded_image():
    image = np.arange(1, 13).reshape(3, 4)
    padded = np.pad(image, 1)
    crops = apply(Crop((3, 5), padding=1), np.stack([image] * 200)).get_input()
    windows = {padded[top : top + 3, left : left + 5].tobytes() for top in range(3) for left in range(2)}
    assert {crop.tobytes() for crop in crops} == windows


def test_evaluation_is_not_random():
    x = images(20, 1, 6, 8)
    assert np.array_equal(apply(Flip(probability=0.9), x, task="evaluate").get_input(), x)
    assert np.array_equal(apply(Flip(probability=1), x, task="evaluate").get_input(), x[..., ::-1])
    assert np.array_equal(apply(Crop(4), x, task="evaluate").get_input(), x[..., 1:5, 2:6])
    assert np.array_equal(apply(Crop(4, random=False), x).get_input(), x[..., 1:5, 2:6])


def test_normalize_by_channel_leaves_labels_alone():
    x = images(2, 2, 2, 2)
    result = apply(Normalize([1, 2], [2, 4]), x, x)
    np.testing.assert_allclose(result.get_input(), np.stack([(x[:, 0] - 1) / 2, (x[:, 1] - 2) / 4], 1))
    assert result.get_label() is x


def test_normalize_takes_vectors_and_integer_pixels_but_not_token_ids():
    result = apply(Normalize([0, 10], 2), np.array([[4, 16]])).get_input()
    assert (result.tolist(), result.dtype) == ([[2, 3]], np.float32)
    mixed = apply(Normalize(std=2), {"ids": np.array([[4]]), "x": np.array([[4.0]])}).get_input()
    assert (mixed["ids"].item(), mixed["x"].item()) == (4, 2)


@pytest.mark.parametrize(
    ("transform", "x", "message"),
    [
        (Rotate(90), images(4, 4), r"Transform.rotate needs images.*shape \(4,\)"),
        (Flip(), images(4), "Transform.flip needs images"),
        (Crop(2), {"a": images(1, 3, 3), "b": images(1, 4, 4)}, "images of one size"),
        (Crop(5), images(1, 4, 6), r"\(5, 5\) does not fit in images of \(4, 6\)"),
        (Crop(2, padding=10**9), images(1, 4, 4), "`padding`"),
        (Normalize([0, 0, 0]), images(1, 8, 8, 3), r"3 channels, but an example has shape \(8, 8, 3\)"),
        (Normalize(), {"ids": np.array([[1]])}, "no feature holds floats"),
    ],
)
def test_data_that_does_not_fit_is_explained(transform, x, message):
    with pytest.raises(DataError, match=message):
        apply(transform, x)


@pytest.mark.parametrize(
    ("kind", "args"),
    [
        (Rotate, {"angle": float("inf")}),
        (Flip, {"direction": "left"}),
        (Flip, {"probability": 1.1}),
        (Crop, {"size": [1, 2, 3]}),
        (Crop, {"size": 0}),
        (Normalize, {"std": [1, 0]}),
        (Normalize, {"mean": []}),
        (Normalize, {"mean": [0, 0], "std": [1, 1, 1]}),
    ],
)
def test_bad_arguments_are_named(kind, args):
    with pytest.raises(ConfigError, match=f"`{next(iter(args))}`"):
        kind(**args)
