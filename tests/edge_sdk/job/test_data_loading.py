import pickle

import numpy as np
import pytest

from device_runtime.bundle.manifest import Manifest
from device_runtime.errors import EdgeError
from device_runtime.interfaces import Context
from device_runtime.specs import Feature, Label
from edge_sdk.job import load_job
from edge_sdk.job.data import load_data

TABLE = "who,a,b,y\n007,1,2,walk\n7,3,4,run\n007,5,6,run\n"
ARRAYS = {"x": np.arange(40.0).reshape(20, 2), "y": np.arange(20) % 3, "who": np.arange(20) % 5}


def load(data, **keys):
    return load_data(
        load_job(None, {"model": "model.py:build", "data": {"client": "who", "label": "y", **data}, **keys})
    )


def fleet_of(data, class_count=6):
    label = Label(name="y", shape=(), dtype="int64", kind="index", class_count=class_count)
    return data.fit(
        Manifest.model_construct(
            features=data.features,
            labels={name: label.replace(classes=each.classes) for name, each in data.labels.items()},
        )
    )


def rows_of(dataset):
    batch = dataset.get_next_batch(dataset.size())
    return batch.get_input().tolist(), batch.get_label().tolist()


def devices_of(population):
    sources = (population.source(index) for index in range(len(population)))
    return dict(zip(population.ids, (rows_of(s.get_dataset("train", Context())) for s in sources), strict=True))


@pytest.fixture
def write(tmp_path):
    def write(text, name="train.csv"):
        (tmp_path / name).write_text(text, "utf-8")
        return tmp_path / name

    return write


def test_a_table_is_split_by_its_client_column_and_its_test_file_is_matched_by_name(write):
    data = load({"path": write(TABLE), "test_path": write("Y;B;extra;A\nWalk;0,5;?;9\n", "test.csv")})
    assert data.features == {"x": Feature(shape=(2,), columns=("a", "b"))}
    assert (data.labels["y"].classes, data.observed["y"][:3]) == (("run", "walk"), ("y", (), True))
    fleet = pickle.loads(pickle.dumps(fleet_of(data)))
    assert devices_of(fleet.population) == {"007": ([[1, 2], [5, 6]], [1, 0]), "7": ([[3, 4]], [0])}
    assert rows_of(fleet.test) == ([[9, 0.5]], [1])


def test_rows_need_a_client_or_a_partition():
    with pytest.raises(EdgeError, match="data: does not say which device has each row"):
        load({"path": ARRAYS, "client": None})


def test_a_tables_label_is_never_guessed(write):
    with pytest.raises(EdgeError, match=r"data\.label: is required, since \S*train\.csv is a table"):
        load({"path": write(TABLE), "label": None})
    assert load({"path": ARRAYS, "label": None}).labels.keys() == {"y"}


def test_a_table_and_arrays_can_test_each_other(write):
    arrays = {"x": [[8, 9]], "y": ["run"], "who": [1]}
    assert rows_of(fleet_of(load({"path": write(TABLE), "test_path": arrays})).test) == ([[8, 9]], [0])
    data = {"path": ARRAYS, "test_path": write("b,y,a\n1,2,3\n")}
    with pytest.raises(EdgeError, match=r"does not name the columns .* inputs\.x\.columns"):
        load(data)
    assert rows_of(fleet_of(load(data, inputs={"x": {"columns": ["a", "b"]}})).test) == ([[3, 1]], [2])
    with pytest.raises(EdgeError, match=r"columns: lists 1, but each example in data\.path has 2 values"):
        load(data, inputs={"x": {"columns": ["a"]}})


def test_the_jobs_table_is_stacked_in_the_order_that_devices_are_told(write):
    inputs = {"x": {"columns": ["b", "a"]}}
    data = load({"path": write(TABLE)}, inputs=inputs)
    assert (data.features["x"].columns, devices_of(fleet_of(data).population)["7"][0]) == (("b", "a"), [[4, 3]])
    with pytest.raises(EdgeError, match=r"inputs\.x\.columns: differs from data\.features"):
        load({"path": write(TABLE), "features": ["a", "b"]}, inputs=inputs)


def test_a_declared_input_names_and_shapes_a_tables_columns(write):
    data = load({"path": write(TABLE), "features": ["b", "a"]}, inputs={"image": {"shape": [2, 1]}})
    assert list(data.features) == ["image"]
    assert devices_of(fleet_of(data).population)["7"][0] == [[[4], [3]]]


@pytest.mark.parametrize(
    ("stored", "declared", "dtype"),
    [
        ("float16", {}, "float32"),
        ("uint8", {}, "float32"),
        ("bool", {}, "float32"),
        ("int32", {}, "int64"),
        ("int64", {"shape": [2]}, "int64"),
        ("int64", {"dtype": "float32"}, "float32"),
        ("uint8", {"dtype": "int64"}, "int64"),
    ],
)
def test_dtypes_follow_the_data_unless_declared(stored, declared, dtype):
    data = load({"path": ARRAYS | {"x": ARRAYS["x"].astype(stored)}}, inputs={"x": declared})
    assert data.features == {"x": Feature(shape=(2,), dtype=dtype)}


def test_a_classes_array_names_the_labels_only_if_it_can():
    assert load({"path": ARRAYS | {"classes": ["c", "a", "b"]}}).labels["y"].classes == ("c", "a", "b")
    assert load({"path": ARRAYS | {"classes": ["c", "a"]}}).labels["y"].classes is None
    assert load({"path": ARRAYS | {"classes": ["c", "a"], "y": ["a", "c"] * 10}}).labels["y"].classes == ("c", "a")


def test_test_fraction_holds_out_whole_devices():
    everyone = devices_of(fleet_of(load({"path": ARRAYS})).population)
    fleet = fleet_of(load({"path": ARRAYS, "test_fraction": 0.4}))
    training = devices_of(fleet.population)
    assert len(training) == 3 and training == {name: everyone[name] for name in training}
    assert rows_of(fleet.test)[0] == sorted(row for name in everyone.keys() - training for row in everyone[name][0])


@pytest.mark.parametrize("kind", ["iid", "dirichlet", "shards"])
def test_a_partition_follows_the_seed_and_keeps_the_files_order(kind):
    def devices(seed):
        data = load({"path": ARRAYS, "client": None, "partition": {"type": kind, "clients": 4}}, seed=seed)
        return [rows for rows, _ in devices_of(fleet_of(data).population).values()]

    assert devices(1) == devices(1) != devices(2)
    assert all(rows == sorted(rows) for rows in devices(1))
    assert sorted(row for rows in devices(1) for row in rows) == ARRAYS["x"].tolist()


def test_the_digest_follows_content_and_split_but_not_the_files_form(write):
    digest = load({"path": write(TABLE)}).digest
    assert (
        load({"path": write("Title\n" + TABLE.replace(",", ";").replace("who;a", "WHO;A"), "b.csv")}).digest == digest
    )
    others = [
        load({"path": write(TABLE.replace(*edit))}) for edit in [("6", "7"), ("4,run", "4,walk"), ("007,5", "7,5")]
    ]
    others += [load({"path": write(TABLE), **more}) for more in [{"test_fraction": 0.5}, {"test_path": write(TABLE)}]]
    assert len({digest, *(other.digest for other in others)}) == 6


def test_digests_are_those_that_released_runs_remember(write):
    partitioned = {"client": None, "partition": {"type": "shards", "clients": 4}, "test_fraction": 0.25}
    assert load({"path": write(TABLE), "test_path": write(TABLE)}).digest[:16] == "0869ff87dd4e87e1"
    assert load({"path": ARRAYS, **partitioned}).digest[:16] == "1686128ea606f0f2"


@pytest.mark.parametrize(
    ("test", "message"),
    [
        ({"x": [[0, np.nan]], "y": [0]}, "nan is not a finite"),
        ({"x": [[0, 0, 0]], "y": [0]}, r"has shape \[3\], but the input 'x' takes \[2\]"),
        ({"x": [[0, 0]], "y": [6]}, "6 is out of range"),
        ({"x": [[0, 0]], "y": ["d"]}, "'d' is not one of the classes"),
        ({"x": [[0, 0]], "y": [0], "classes": ["c", "b", "a"]}, "numbered by other `classes`"),
    ],
)
def test_test_data_is_checked_as_well(test, message):
    with pytest.raises(EdgeError, match=rf"^data\.test_path, array .*{message}"):
        fleet_of(load({"path": ARRAYS | {"classes": ["a", "b", "c"]}, "test_path": test}))


def test_labels_that_differ_in_case_need_classes_to_say_what_is_meant(write):
    path = write(TABLE.replace("4,run", "4,Walk"))
    with pytest.raises(EdgeError, match="row 3, column 'y': 'Walk' differs from 'walk'"):
        load({"path": path})
    assert devices_of(fleet_of(load({"path": path}, classes=["run", "walk"])).population)["7"][1] == [1]


@pytest.mark.parametrize("slip", ["walk.", "ｗａｌｋ"])
def test_a_label_that_only_looks_like_another_is_not_a_new_class(write, slip):
    with pytest.raises(EdgeError, match="differs from 'walk'"):
        load({"path": write(TABLE.replace("4,run", f"4,{slip}"))})


def test_ids_that_differ_in_case_are_two_devices_with_a_warning(write, caplog):
    assert tuple(load({"path": write("who,a,y\nann,1,0\nAnn,2,1\n")}).ids) == ("ann", "Ann")
    assert "'ann' and 'Ann' count as two devices" in caplog.text


def test_inputs_that_do_not_match_the_data_are_refused(write):
    with pytest.raises(EdgeError, match=r"columns 'a', 'b': each example has shape \[2\], but the input 'x' takes"):
        load({"path": write(TABLE)}, inputs={"x": {"shape": [3]}})
    with pytest.raises(EdgeError, match=r"data\.features: differs from the columns of the `inputs`"):
        load({"path": write(TABLE), "features": "a"}, inputs={"a": {}, "b": {}})
    with pytest.raises(EdgeError, match=r"'X' is not among data\.features; did you mean 'x'"):
        load({"path": ARRAYS, "features": "x"}, inputs={"X": {}})


@pytest.mark.slow
def test_motionsense_gives_the_same_people_and_labels_from_both_of_its_files(shared):
    windows = load({"path": shared("data/motionsense_windows.npz"), "client": "subject"})
    table = load({"path": shared("data/motionsense_features.csv"), "client": "subject", "label": "activity"})
    assert (windows.features["x"].shape, table.features["x"].shape) == ((6, 64), (24,))
    assert windows.labels["y"].classes == table.labels["activity"].classes
    labels = [{name: y for name, (_, y) in devices_of(fleet_of(data).population).items()} for data in (windows, table)]
    assert labels[0] == labels[1] and len(labels[0]) == 24 and sum(map(len, labels[0].values())) == 10_854
