import io
import tracemalloc

import numpy as np
import pytest

from device_runtime.data.examples import open_records
from device_runtime.data.table import Table
from device_runtime.errors import DataError


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr("device_runtime.data.arrays.CHUNK_BYTES", 2**12)
    monkeypatch.setattr("device_runtime.data.delimited._CELLS_AT_ONCE", 200)
    monkeypatch.setattr("device_runtime.data.delimited._BYTES_IN_MEMORY", 2**10)


def joined(records):
    chunks = list(records.chunks(records.names()))
    return {name: np.concatenate([chunk[name] for chunk in chunks]).tolist() for name in records.names()}


def table(text):
    return Table(io.StringIO(text), "t.csv", [])


def test_the_whole_table_settles_each_chunks_marks_and_kinds():
    text = "Title\n\nsize;note\n" + "1,250;7\n" * 150 + "0,5;café\n" * 150 + "2;\n"
    assert joined(table(text)) == {
        "size": [1.25] * 150 + [0.5] * 150 + [2],
        "note": ["7"] * 150 + ["café"] * 150 + [""],
    }
    with pytest.raises(DataError, match="row 305, column 'size': '4l' is not a finite"):
        joined(table(text + "4l;x\n"))
    np.testing.assert_equal(joined(table("a,b\n1,2\n3,\n4,?\n"))["b"], [2, np.nan, np.nan])


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("id;note\n1;a\n2;b\n3;one, two, three, four\n4;c\n", ("id", "note")),
        ("Survey,March,,,\n0,1,2,3,label\n5,6,7,8,9\n5,6,7,8,9\n", ("0", "1", "2", "3", "label")),
        ("By us, here\n" * 4 + "a;b;c\n1,5;2;3\n1;2;3\n1;2;3\n", ("a", "b", "c")),
        ("a,b\n1,2,\n3,4,\n", ("a", "b")),
    ],
)
def test_the_header_is_found_with_no_names_to_go_by(text, names):
    assert table(text).names() == names


@pytest.mark.parametrize("start", ["PAR1,y", "€ paid,y"])
def test_a_table_may_start_like_another_format(tmp_path, start):
    (tmp_path / "t.csv").write_text(f"{start}\n1,2\n", "cp1252")
    assert open_records(tmp_path / "t.csv", []).names() == tuple(start.split(","))


def test_an_endless_line_is_refused(monkeypatch):
    monkeypatch.setattr("device_runtime.data.delimited.MAX_LINE_CHARACTERS", 100)
    with pytest.raises(DataError, match="a line of 100 characters or more"):
        table("a,b\n1,2\n" + "1," * 100)


@pytest.mark.parametrize("order", "CF")
def test_an_npz_gives_the_arrays_that_have_its_rows(tmp_path, caplog, order):
    x, y = np.random.default_rng(0).normal(size=(500, 2, 3)).astype(">f4", order), np.array([b"a", b"bc"] * 250)
    np.savez_compressed(tmp_path / "d.npz", x=x, y=y, classes=["a", "bc"], mean=np.zeros(3), notes=np.array([{}]))
    assert joined(open_records(tmp_path / "d.npz", [])) == {"x": x.tolist(), "y": ["a", "bc"] * 250}
    assert "leaving out ['mean', 'notes']" in caplog.text


@pytest.mark.parametrize(
    ("y", "message"), [(np.zeros(999), "has 999 rows"), (np.append(np.zeros(999), np.nan), "row 999 counting from 0")]
)
def test_a_fault_in_a_late_chunk_keeps_its_place(tmp_path, y, message):
    np.savez(tmp_path / "d.npz", x=np.zeros((1000, 2)), y=y)
    with pytest.raises(DataError, match=f"array 'y'.*{message}"):
        joined(open_records(tmp_path / "d.npz", []))


@pytest.mark.parametrize("name", ["d.csv", "d.npz"])
def test_memory_does_not_follow_the_file(tmp_path, name):
    path, rows, cell = tmp_path / name, 4000, "word " * 800
    if name == "d.csv":
        path.write_text("x,y\n" + f"{cell},1\n" * rows)
    else:
        np.savez(path, x=np.zeros((rows, 500)), y=np.ones(rows))
    tracemalloc.start()
    total = sum(chunk["y"].sum() for chunk in open_records(path, ["y"]).chunks(["x", "y"]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == rows
    assert peak < path.stat().st_size / 3
