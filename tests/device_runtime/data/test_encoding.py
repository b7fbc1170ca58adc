"""Raw records against the golden vectors, and the same records in every form that a device can hold."""

import json
from datetime import date

import numpy as np
import pytest

from device_runtime import Context, Encoder, ExampleStore
from device_runtime.bundle.manifest import Manifest
from device_runtime.cells import category_key
from device_runtime.columns import CategoryRule, DateRule, Encoding, NumberRule, TimeColumn
from device_runtime.data.device_data import fit_data, follow
from device_runtime.data.examples import all_examples
from device_runtime.errors import DataError
from device_runtime.pipeline.holdout import HoldoutSource
from device_runtime.pipeline.state import DeviceState
from device_runtime.specs import Feature
from tests.vectors.notation import read


def cases(group):
    return pytest.mark.parametrize("case", read("columns")[group], ids=lambda case: case["name"])


def encoded(case):
    return Encoder({name: Encoding(**each) for name, each in case["encodings"].items()}).encode(case["records"])


def manifest_of(feature, **keys):
    return Manifest.model_construct(features={"x": feature}, labels={}, **keys)


def values_in(source, kind="train"):
    dataset = source.get_dataset(kind, Context())
    return all_examples(dataset).get_input().tolist() if dataset.size() else []


@cases("keys")
def test_a_cell_has_this_key(case):
    assert category_key(case["cell"]) == case["key"]


@cases("records")
def test_records_are_encoded_to_the_bit(case):
    def bits(arrays):
        return {name: (array.dtype, array.shape, array.tobytes()) for name, array in arrays.items()}

    assert bits(encoded(case)) == bits(case["expected"])


@cases("refused")
def test_a_bad_record_is_refused_by_its_field(case):
    with pytest.raises(DataError, match="'a'"):
        encoded(case)


@cases("holdouts")
def test_the_latest_are_held_back_and_never_one_that_was_trained_on(case):
    keys = {"holdout": case["holdout"], "holdout_by": "time", "holdout_time": TimeColumn(column="time")}
    manifest, state = manifest_of(Feature(shape=()), **keys), DeviceState()
    for step in case["steps"]:
        records = [{"x": row, "time": time} for row, time in enumerate(step["times"])]
        source = HoldoutSource(fit_data(records, manifest), manifest, state)
        assert values_in(source, "test") == step["held"]
        assert values_in(source) == [row for row in range(len(records)) if row not in step["held"]]
        state = source.kept_in(state)


def test_a_store_holds_back_what_it_got_last(tmp_path):
    store, manifest = ExampleStore(tmp_path / "store"), manifest_of(Feature(shape=()), holdout=0.25, holdout_by="time")
    for value in 4, 3, 2, 1:
        store.add({"x": value})
    assert values_in(HoldoutSource(follow(tmp_path / "store").fit(manifest), manifest, DeviceState()), "test") == [1]


def test_rows_with_no_times_are_not_scored_once_trained_on_though_they_move():
    manifest = manifest_of(Feature(shape=()), holdout=0.5, holdout_by="time")
    first = HoldoutSource(fit_data({"x": [1, 2, 3, 4]}, manifest), manifest, DeviceState())
    assert values_in(first) == [1, 2]
    moved = HoldoutSource(fit_data({"x": [4, 1, 2, 3]}, manifest), manifest, first.kept_in(DeviceState()))
    assert values_in(moved, "test") == [3]


RULES = (
    NumberRule(column="age", fill=9),
    CategoryRule(column="town", values=("New York",)),
    DateRule(column="day", parts=("year",), format="dmy"),
)
TOWNS = manifest_of(Feature(shape=(4,), encoding=Encoding(dtype="float32", rules=RULES)))
RECORDS = [{"town": "Oslo", "day": None}, {"age": 1.5, "town": "New York", "day": date(2030, 1, 2)}]
EXPECTED = [[9, 1, 0, 0], [1.5, 0, 1, 1]]


@pytest.mark.parametrize(
    "text",
    [
        "age, town, day\n?, Oslo, ?\n1.5, new  york , 2030-01-02\n",
        "Day;Town;AGE\r\n;;NA\r\n02.01.2030;NEW YORK;1,5\r\n",
        'A title, with a comma\n age  town day\n  nan Oslo NA \n1.5\t"New York"  2/1/2030\n',
        "".join(json.dumps(record, default=str) + "\n" for record in RECORDS),
    ],
)
def test_a_file_is_read_however_it_was_saved(text, tmp_path):
    (tmp_path / "mine").write_bytes(text.encode())
    assert values_in(fit_data(tmp_path / "mine", TOWNS)) == EXPECTED


def test_dicts_arrays_and_a_store_are_read_alike(tmp_path):
    store = ExampleStore(tmp_path / "store")
    for record in (*RECORDS, {"of_another_job": 1}, {"age": "old"}):
        store.add(record)
    days = np.array(["NaT", "2030-01-02"], "datetime64[ns]")
    arrays = {"age": np.float32([np.nan, 1.5]), "town": [None, "New York"], "day": days}
    for source in fit_data(RECORDS, TOWNS), fit_data(arrays, TOWNS), follow(tmp_path / "store").fit(TOWNS):
        assert values_in(source) == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("age,town,day\n1,a,\nold,b,\n", "row 3, column 'age': 'old' is not a finite number"),
        ('age,town,day\n"1,250",a,\n', "row 2, column 'age': '1,250' could have decimals or thousands"),
        ("age,town,day\n1,a,1/31/2024\n", "row 2, column 'day': '1/31/2024' is not a date"),
        ("age,twon,day\n1,a,\n", "has no column 'town'; did you mean 'twon'"),
        ('{"age": 1, "town": "a", "day": ""}\n{"town": {"a": 1}}\n', "line 2, field 'town': 'a dict' is not"),
    ],
)
def test_a_mistake_is_named_by_its_place(text, message, tmp_path):
    (tmp_path / "mine").write_text(text)
    with pytest.raises(DataError, match=message):
        fit_data(tmp_path / "mine", TOWNS)
