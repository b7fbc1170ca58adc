"""`ExampleStore` by itself, and the examples that it gives a job."""

import re
import shutil
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest

from device_runtime import EdgeError, ExampleStore
from device_runtime.bundle.manifest import Manifest
from device_runtime.data import store_file
from device_runtime.data.device_data import follow
from device_runtime.pipeline.holdout import HoldoutSource
from device_runtime.pipeline.state import DeviceState
from device_runtime.specs import Feature, Label
from tests.support.hosting import eventually

GOLDEN = Path(__file__).parents[2] / "golden" / "example_stores" / "v1.db"
DAY = timedelta(days=1)
ADDING = """
import itertools, sys
from device_runtime import ExampleStore
store = ExampleStore(sys.argv[1])
for number in itertools.count(int(sys.argv[2])):
    store.add({"x": [number, 0], "y": "sit", "picture": [0.5] * 2000})
    print(number, flush=True)
"""


def job(label="y", classes=("sit", "walk"), **features):
    """The part of a manifest that says what an example is."""
    label = Label(name=label, shape=(), dtype="int64", kind="index", class_count=len(classes))
    features = features or {"x": Feature(shape=(2,))}
    labels = {label.name: label.replace(classes=classes)}
    return Manifest.model_construct(features=features, labels=labels, holdout=0.3, holdout_by="content")


def rows_in(source, kind="train"):
    dataset = source.get_dataset(kind, {})
    batch = dataset.get_next_batch(dataset.size())
    return list(zip(batch.get_input().tolist(), batch.get_label().tolist(), strict=True))


def rows_for(path, manifest=None):
    return rows_in(follow(path).fit(manifest or job()))


def on_disk(path):
    return b"".join(file.read_bytes() for file in path.parent.iterdir())


@pytest.fixture
def path(tmp_path):
    return tmp_path / "app" / "examples.db"


@pytest.fixture
def later(monkeypatch):
    """Moves the clock on."""
    return lambda age, now=time.time: monkeypatch.setattr(time, "time", lambda: now() + age.total_seconds())


def test_each_job_gets_the_examples_that_fit_it_in_their_order(path, caplog):
    store = ExampleStore(path)
    for example in [
        {"x": [1, 2], "y": "walk"},
        {"x": np.array([3, 4], ">f4"), "y": 0, "note": ["", "new\0field"]},
        {"x": [5, 6]},
        {"x": [5, 6, 7], "y": "sit"},
        {"x": ["5", "6"], "y": "sit"},
        {"x": [5, 6], "y": "swim"},
        {"x": [1e300, 6], "y": "sit"},
        {"Sway": 8, "pace": 7.5, "y": "Sit"},
        {"sway": [8, 8], "pace": 7.5, "y": "sit"},
        {"x": [9, 10], "y": "sit"},
        {"x": [5, 6], "y": 2},
    ]:
        store.add(example)
    assert rows_for(path) == [([1, 2], 1), ([3, 4], 0), ([9, 10], 0)]
    assert len(caplog.records) == 1
    by_columns = job(x=Feature(shape=(2,), columns=("pace", "sway")))
    assert rows_for(path, by_columns) == [([1, 2], 1), ([3, 4], 0), ([7.5, 8], 0), ([9, 10], 0)]
    assert rows_for(path, job(classes=("swim", "fly"))) == [([3, 4], 0), ([5, 6], 0)]
    assert (rows_for(path, job(label="mood")), len(store)) == ([], 11)


def test_a_shape_is_never_guessed_and_a_column_may_share_its_inputs_name(path):
    store = ExampleStore(path)
    store.add({"window": np.ones((3, 2)), "x": 1, "y": 2, "kind": "sit"})
    assert rows_for(path, job("kind", window=Feature(shape=(2, 3)))) == []
    assert rows_for(path, job("kind", x=Feature(shape=(2,), columns=("y", "x")))) == [([2, 1], 0)]
    assert rows_for(path, job("kind", x=Feature(shape=(1,), columns=("z",)))) == []
    both = follow(path).fit(job("kind", x=Feature(shape=(1,)), window=Feature(shape=(3, 2))))
    inputs = both.get_dataset("train", {}).get_next_batch(9).get_input()
    assert {name: values.shape for name, values in inputs.items()} == {"x": (1, 1), "window": (1, 3, 2)}


ENDLESS = []
ENDLESS.append(ENDLESS)


@pytest.mark.parametrize(
    ("example", "message"),
    [
        ({}, "has no fields"),
        ([1, 2], "is of type list"),
        ({1: 2}, "a field named 1"),
        ({"y": 1, "x": [1, float("nan")]}, "'x' holds nan"),
        ({"x": [[1, 2], [3]]}, "'x' is ragged"),
        ({"x": [1, "2"]}, "'x' mixes text with numbers"),
        ({"x": [None]}, "'x' holds a value of type NoneType"),
        ({"x": {"a": 1}}, "'x' holds a value of type dict"),
        ({"x": b"raw"}, "'x' holds a value of type bytes"),
        ({"x": 2**70}, "'x' holds a value of type int.*64 bits"),
        ({"x": "\ud800"}, "'x' is not a plain array or valid text"),
        ({"x": np.ma.masked_array([1, 2], [0, 1])}, "'x' has masked values"),
        ({"x": []}, "'x' is empty"),
        ({"x": ENDLESS}, "'x' has more than 16 axes"),
        ({"x": np.zeros(2**21 + 1)}, "'x' takes the example past 16 MiB"),
        (dict.fromkeys(map(str, range(5000)), 1), "5,000 fields"),
    ],
)
def test_an_example_that_could_suit_no_job_is_refused(path, example, message):
    with pytest.raises(EdgeError, match=f"examples.db: .*{message}"):
        ExampleStore(path).add(example)
    assert len(ExampleStore(path)) == 0


@pytest.mark.parametrize("limit", [{"max_age": 30}, {"max_age": -DAY}, {"max_examples": 0}, {"max_examples": 2.5}])
def test_a_wrong_limit_is_refused(path, limit):
    with pytest.raises(EdgeError, match=next(iter(limit))):
        ExampleStore(path, **limit)


@pytest.mark.slow
def test_the_oldest_go_and_leave_no_copy_in_the_file(path):
    """Rows of uneven length make SQLite move them between its pages."""
    store = ExampleStore(path, max_examples=60)
    for number, length in enumerate(np.random.default_rng(0).integers(1500, size=300)):
        store.add({"note": f"secret{number}." + "a" * (length if number % 3 else 0)})
        assert min(map(int, re.findall(rb"secret(\d+)\.", on_disk(path))), default=number) > number - 60
    assert len(store) == 60


def test_clearing_erases_and_the_file_is_private(path):
    store = ExampleStore(path)
    store.add({"x": [1, 2], "y": "sit", "diary": "secret " * 10_000})
    followed = follow(path)
    before = followed.generation(), rows_in(followed.fit(manifest := job()))
    assert b"secret" in on_disk(path)
    store.clear()
    assert not re.search(b"secret|diary", on_disk(path))
    assert (len(store), path.stat().st_mode & 0o077, path.stat().st_size < 10_000) == (0, 0, True)
    store.add({"x": [3, 4], "y": "sit"})
    assert (before[1], rows_in(followed.fit(manifest))) == ([([1, 2], 0)], [([3, 4], 0)])
    assert followed.generation() != before[0]


def test_the_limits_hold_for_whoever_opens_the_file_until_they_are_replaced(path, later):
    store = ExampleStore(path, DAY, 2)
    for number in range(3):
        later(number * DAY / 3)
        ExampleStore(path).add({"x": [number, 0], "y": "sit", "note": f"secret{number}"})
    followed, manifest = follow(path), job()
    assert rows_in(followed.fit(manifest)) == [([1, 0], 0), ([2, 0], 0)]
    later(1.5 * DAY)
    assert rows_in(followed.fit(manifest)) == [([2, 0], 0)]
    assert re.findall(rb"secret\d", on_disk(path)) == [b"secret2"]
    ExampleStore(path, 9 * DAY)
    later(8 * DAY)
    assert len(store) == 1
    later(10 * DAY)
    assert len(ExampleStore(path, 99 * DAY)) == 0


@pytest.mark.slow
def test_an_example_expires_from_the_disk_with_no_further_call(path):
    store = ExampleStore(path, timedelta(seconds=0.3))
    store.add({"note": "secret"})
    eventually(lambda: b"secret" not in path.read_bytes())


def test_a_snapshot_stays_as_it_was_and_only_a_change_makes_another(path, monkeypatch):
    monkeypatch.setattr(store_file, "CHUNK_BYTES", 1000)
    store, followed, manifest = ExampleStore(path, max_examples=5), follow(path), job()
    for number in range(5):
        store.add({"x": [number, 0], "y": "sit"})
    assert (first := followed.fit(manifest)) is followed.fit(manifest)
    store.add({"x": [5.5, 0], "y": "sit"})
    assert [x[0] for x, _ in rows_in(followed.fit(manifest))] == [1, 2, 3, 4, 5.5]
    assert [x[0] for x, _ in rows_in(first)] == [0, 1, 2, 3, 4]


@pytest.mark.slow
def test_an_example_keeps_its_side_of_the_holdout_as_others_come_and_go(path):
    store, followed, manifest = ExampleStore(path, max_examples=20), follow(path), job()
    sides = {"train": set(), "test": set()}
    for number in range(50):
        store.add({"x": [number, 0], "y": "sit"})
        for kind, seen in sides.items():
            seen |= {x[0] for x, _ in rows_in(HoldoutSource(followed.fit(manifest), manifest, DeviceState()), kind)}
    assert sorted([*sides["train"], *sides["test"]]) == list(range(50))
    assert len(sides["test"]) > 5


@pytest.mark.slow
def test_every_add_that_returned_outlasts_a_kill_beside_other_writers(path):
    def add_until_killed(first):
        with subprocess.Popen([sys.executable, "-c", ADDING, path, str(first)], stdout=subprocess.PIPE) as process:
            confirmed = [process.stdout.readline() for _ in range(10)]
            time.sleep(first % 7 / 1000)
            process.kill()
            return {int(line) for line in [*confirmed, *process.stdout]}

    def add_here(first):
        for number in range(first, first + 10):
            ExampleStore(path).add({"x": [number, 0], "y": "sit"})
        return set(range(first, first + 10))

    with ThreadPoolExecutor(4) as pool:
        writers = [pool.submit(add, 10_000 * n) for n, add in enumerate([add_until_killed, add_here] * 4)]
    confirmed = set().union(*(writer.result() for writer in writers))
    stored = [x[0] for x, _ in rows_for(path)]
    assert confirmed <= set(stored)
    assert len(set(stored)) == len(stored) == len(ExampleStore(path)) <= len(confirmed) + 4


def test_a_store_of_the_first_format_opens_whole(tmp_path):
    store = ExampleStore(path := shutil.copy(GOLDEN, tmp_path))
    manifest = job(x=Feature(shape=(2,), columns=("pace", "sway")))
    assert rows_for(Path(path), manifest) == [([1, 2], 1), ([0.5, 255], 0), ([3, 4], 1)]
    store.add({"x": [5, 6], "y": "sit"})
    assert len(store) == 3


def run_sql(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute(statement)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_text("x,y\n1,2\n"), "is damaged, or is not an example store"),
        (lambda path: path.write_text("\n"), "is damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:1500]), "is damaged"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"walk", b"talk")), "is damaged"),
        (lambda path: (path.unlink(), run_sql(path, "CREATE TABLE mine (x)")), "is not an example store"),
        (lambda path: run_sql(path, "DELETE FROM store"), "is damaged"),
        (lambda path: run_sql(path, "PRAGMA user_version = 2"), "has format 2.*upgrade it"),
    ],
)
def test_a_damaged_or_foreign_file_gets_one_message_and_is_left_alone(tmp_path, spoil, message):
    spoil(path := Path(shutil.copy(GOLDEN, tmp_path)))
    before = path.read_bytes()
    with pytest.raises(EdgeError, match=f"v1.db.* {message}"):
        rows_for(Path(ExampleStore(path)))
    assert path.read_bytes() == before
