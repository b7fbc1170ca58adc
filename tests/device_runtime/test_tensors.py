import numpy as np
import pytest
import safetensors.numpy

from device_runtime import tensors
from device_runtime.tensors import VectorLayout, flatten, is_finite

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("fill", [0, 1e-45, 1, -3e38])
@pytest.mark.parametrize("fault", [np.nan, np.inf, -np.inf])
def test_one_bad_value_is_found_wherever_it_lies(fill, fault):
    array = np.full((7, 19), fill, np.float32)
    assert is_finite(array)
    for place in range(array.size):
        array.flat[place] = fault
        assert not is_finite(array) and not is_finite(array.T)
        array.flat[place] = fill


def test_scalars_and_empty_arrays():
    assert is_finite(np.array(2, np.float32)) and is_finite(np.zeros((0, 3), np.float32))
    assert not is_finite(np.array(np.nan, np.float32))


def test_a_layout_joins_tensors_in_its_own_order_and_splits_them_as_views():
    named = {"turned": np.arange(6, dtype=np.float32).reshape(2, 3).T, "single": np.float32(9), "other": np.ones(2)}
    layout = VectorLayout({"single": (), "turned": (3, 2)})
    vector = layout.join(named)
    assert (vector.dtype, vector.tolist(), layout.size) == (np.float32, [9, 0, 3, 1, 4, 2, 5], 7)
    for name, tensor in layout.split(vector).items():
        np.testing.assert_array_equal(tensor, named[name], strict=True)
        assert np.shares_memory(tensor, vector)
    assert flatten([], np.float64).shape == (0,)


@pytest.mark.parametrize("metadata", [None, {}, {"report": 'é "\n\x01'}])
def test_a_file_has_the_very_bytes_that_the_library_writes(metadata):
    """Stored runs know their versions by the checksums of what the library wrote."""
    grid = np.arange(6, dtype=np.float32).reshape(2, 3)
    given = {f"é{place}": grid.astype(code) for place, code in enumerate("?bBhHiIqQefd")}
    given |= {"turned": grid.T, "count": np.array(5), "none": grid[:0], "swapped": grid.astype(">f4"), "Z": grid}
    expected = safetensors.numpy.save({name: np.asarray(each, order="C") for name, each in given.items()}, metadata)
    assert tensors.encode(given, metadata) == b"".join(tensors.encode_in_parts(given, metadata)) == expected
