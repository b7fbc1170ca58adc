"""`data info` and `data convert`."""

import io
import json
import os
import signal
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from rich.console import Console
from safetensors.numpy import load_file

from device_runtime import console
from edge_sdk.data import progress
from edge_sdk.data.formats import fedjax
from edge_sdk.data.formats.fedjax import SQLiteFederatedData, SQLiteFederatedDataBuilder
from edge_sdk.job import load_job
from edge_sdk.job.data import load_data
from tests.support.tff import example, write_tff

TABLE = "Survey\n\nWho;Speed;Gait\n7;0,5;walk\n007;2,5;run\n7;1,5;walk\nZoë;3;run\n7;-1;walk\n007;4;run\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("people.csv").write_text(TABLE, encoding="utf-16")
    return tmp_path


def write_clients(path, clients):
    with SQLiteFederatedDataBuilder(path) as builder:
        builder.add_many(clients.items())


def read_clients(path):
    with SQLiteFederatedData.new(path) as data:
        return [
            (client_id, {name: values.tolist() for name, values in client.raw_examples.items()})
            for client_id, client in data.clients()
        ]


def write_leaf(path, clients):
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps({"users": list(clients), "user_data": clients}))


def test_info_gives_a_tables_figures(cli):
    facts = cli("data", "info", "people.csv", "--client", "who", "--label", "GAIT", "--json").json

    assert (facts["format"], facts["clients"], facts["examples"]) == ("table", 3, 6)
    assert list(facts["features"]) == ["Speed", "Gait"]
    assert facts["features"]["Speed"] == {"dtype": "float64", "shape": [], "min": -1, "max": 4, "not_finite": 0}
    assert facts["sizes"] == {"min": 1, "median": 2, "mean": 2, "max": 3, "empty": 0, "gini": pytest.approx(2 / 9)}
    assert (facts["labels"]["counts"], facts["labels"]["skew"]) == ({"run": 3, "walk": 3}, 1)


def test_info_works_on_rows_without_clients_and_names_their_classes(cli):
    np.savez("rows.npz", x=np.ones((4, 2, 3), np.uint8), y=[1, 0, 1, 1], classes=["no", "yes"], version=3)

    facts = cli("data", "info", "rows.npz", "--json").json
    sheet = cli("data", "info", "rows.npz").out

    assert (facts["clients"], facts["examples"], facts["sizes"], facts["labels"]["skew"]) == (None, 4, None, None)
    assert facts["labels"]["counts"] == {"no": 1, "yes": 3}
    assert "x: uint8 [2, 3], from 1 to 1" in sheet
    assert "pass --client" in sheet


def test_info_counts_empty_clients_and_gaps_and_prints_text_as_it_is(cli):
    labels = np.array([b"[bold]a", b"\x1b[2J\xff"], object)
    filled = {"[red]x": np.array([np.nan, 2]), "label": labels}
    write_clients("odd.db", {b"": {name: values[:0] for name, values in filled.items()}, b"\xff": filled})

    sheet = cli("data", "info", "odd.db").out

    assert "2, of which 1 with no examples" in sheet
    assert "[red]x: float64, from 2 to 2; 1 NaN or infinite" in sheet
    assert "[bold]a" in sheet
    assert "\x1b" not in sheet


def test_info_warns_of_labels_and_ids_that_are_spelt_two_ways(cli):
    Path("typed.csv").write_text("id,speed,label\nann,1,walk\nAnn,2,Walk\n")

    ended = cli("data", "info", "typed.csv", "--client", "id", "--json")

    assert ended.json["labels"]["counts"] == {"Walk": 1, "walk": 1}
    assert "row 3, column 'label': 'Walk' differs from 'walk'" in ended.err
    assert "'ann' and 'Ann' count as two" in ended.err


def test_the_split_that_is_read_is_named(cli):
    write_leaf(Path("leaf/train/a.json"), {"ann": {"x": [[1, 2], [3, 4]], "y": [0, 1]}})
    write_leaf(Path("leaf/test/a.json"), {"bo": {"x": [[5, 6]], "y": [1]}})

    assert "test, train (shown)" in cli("data", "info", "leaf").out
    assert "only the split 'train'" in cli("data", "convert", "leaf", "train.db").err
    assert cli("data", "convert", "leaf", "test.db", "--split", "test", "--shape", "x=2x1").err == ""
    assert read_clients("test.db") == [(b"bo", {"x": [[[5], [6]]], "y": [1]})]


def test_a_table_is_gathered_by_client(cli):
    result = cli("data", "convert", "people.csv", "-o", "new/people.sqlite", "--client", "who", "--json").json

    assert (result["clients"], result["examples"], result["features"]) == (3, 6, ["Speed", "Gait"])
    assert read_clients("new/people.sqlite") == [
        (b"7", {"Speed": [0.5, 1.5, -1], "Gait": [b"walk"] * 3}),
        (b"007", {"Speed": [2.5, 4], "Gait": [b"run"] * 2}),
        ("Zoë".encode(), {"Speed": [3], "Gait": [b"run"]}),
    ]
    assert [path.name for path in Path("new").iterdir()] == ["people.sqlite"]


def test_features_leave_a_column_with_a_slip_unread(cli):
    Path("notes.csv").write_text("id,note,speed,label\na,4l,1,0\nb,4,2,1\nb,5,3,1\n")

    mistake = cli("data", "convert", "notes.csv", "out.db", "--client", "id").mistake

    assert "row 2, column 'note'" in mistake
    assert "--features" in mistake
    assert cli("data", "convert", "notes.csv", "out.db", "--client", "id", "--features", "Speed").status == 0
    assert read_clients("out.db") == [(b"a", {"speed": [1], "label": [0]}), (b"b", {"speed": [2, 3], "label": [1, 1]})]


@pytest.mark.parametrize("name", ["fedjax_small", "tff_small"])
def test_upstreams_files_are_converted_exactly(cli, shared, name):
    expected = json.loads(shared(f"fixtures/{name}.expected.json").read_text())
    clients = expected["clients"] if "clients" in expected else expected["splits"]["train"]

    assert cli("data", "convert", shared(f"fixtures/{name}.sqlite"), "out.db").status == 0

    for (_, written), client in zip(read_clients("out.db"), clients, strict=True):
        assert written.keys() == client["features"].keys()
        for feature, values in client["features"].items():
            flat = np.array(written[feature], object).ravel().tolist()
            assert flat == values.get("values") or [text.hex() for text in flat] == values["values_hex"]


@pytest.mark.parametrize("source", ["rows.npz", "clients.db"])
@pytest.mark.parametrize(
    "partition", [{"type": "iid"}, {"type": "dirichlet", "alpha": 0.2}, {"type": "shards", "per_client": 3}]
)
def test_a_partition_is_that_of_a_job_with_the_seed(cli, starter, source, partition):
    x, y = np.arange(90.0)[:, None], np.random.default_rng(0).choice(["run", "é", "Walk"], 90)
    np.savez("rows.npz", x=x, y=y)
    write_clients("clients.db", {b"b": {"x": x[:40], "y": y[:40]}, b"a": {"x": x[40:], "y": y[40:]}})
    partition = partition | {"clients": 12}
    flags = [f"--{key.replace('type', 'partition').replace('_', '-')}={value}" for key, value in partition.items()]
    keys = {"name": "a", "model": "model.py:build", "train": "train_config.json", "seed": 5}
    Path("job.json").write_text(json.dumps(keys | {"data": {"path": source, "partition": partition}}))
    dealt = load_data(load_job(Path("job.json"))).devices

    assert cli("data", "convert", source, "out.db", "--seed", 5, *flags).status == 0

    assert read_clients("out.db") == [
        (name.encode(), {"x": x[rows].tolist(), "y": [text.encode() for text in y[rows]]})
        for name, rows in zip(dealt.ids, np.split(dealt.rows, dealt.offsets[1:-1]), strict=True)
    ]


@pytest.mark.slow
def test_a_converted_table_trains_to_the_same_bits(cli, starter):
    quick = ["--set", "federation.rounds=2", "--set", "emulator.workers=1", "--json"]
    assert cli("data", "convert", "data.csv", "data.sqlite", "--client", "phone").status == 0

    table = cli("emulate", "job.yaml", "-o", "a", *quick).json
    converted = cli(
        "emulate", "job.yaml", "-o", "b", *quick, "--set=data.path=data.sqlite", "--set=data.client=null"
    ).json

    np.testing.assert_equal(load_file("b/model.safetensors"), load_file("a/model.safetensors"))
    assert converted["metrics"] == pytest.approx(table["metrics"])


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ("peeple.csv new/out.db --client who", "peeple.csv"),
        ("people.csv --client who", "name the file to write"),
        ("people.csv a.db -o b.db --client who", "both a.db and b.db"),
        ("people.csv people.csv --client who --overwrite", "the source itself"),
        ("people.csv . --client who --overwrite", "is not a file"),
        ("people.csv people.csv/out.db --client who", "cannot write"),
        ("people.csv new/out.db", "add --client"),
        ("people.csv out.db --client whom", "did you mean 'Who'"),
        ("people.csv out.db --client who --features sped", "did you mean 'Speed'"),
        ("people.csv out.db --client who --partition iid --clients 2", "remove one"),
        ("people.csv out.db --partition iid", "--clients: is required"),
        ("people.csv out.db --clients 2", "--partition: is required"),
        ("people.csv out.db --partition even --clients 2", "--partition: should be 'iid'"),
        ("people.csv out.db --partition iid --clients 2 --alpha 1", "--alpha belongs to"),
        ("people.csv out.db --partition dirichlet --clients 2 --alpha nan", "--alpha: should be"),
        ("people.csv out.db --partition shards --clients 2 --per-client 0", "--per-client: should be"),
        ("people.csv out.db --partition IID --clients 7 --features speed", "--clients: 7 clients need at least 7 rows"),
        ("people.csv out.db --partition shards --clients 2", "name it with --label"),
        ("people.csv out.db --client who --split test", "has no splits"),
        ("people.csv out.db --client who --shape speed", "as in pixels=28,28"),
        ("people.csv new/deep/out.db --client who --shape speed=2,2", "--shape takes [2, 2]"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(cli, folder, args, words):
    assert words in cli("data", "convert", *args.split()).mistake
    assert [path.name for path in folder.iterdir()] == ["people.csv"]


@pytest.mark.parametrize("command", [["info", "in.db"], ["convert", "in.db", "out.db"]])
def test_a_ragged_or_corrupt_client_is_named(cli, command):
    write_clients("in.db", {b"ann": {"x": np.ones((1, 2))}, b"bo": {"x": np.ones((1, 3))}})
    ragged = cli("data", *command).mistake
    with closing(sqlite3.connect("in.db")) as database, database:
        database.execute("UPDATE federated_data SET data = substr(data, 1, 12) WHERE rowid = 2")

    assert "client 'bo', feature 'x': is numbers of shape [3], but for client 'ann'" in ragged
    assert "client 'bo': its data is damaged" in cli("data", *command).mistake
    assert not Path("out.db").exists()


def test_a_file_is_replaced_only_when_asked(cli):
    Path("out.db").write_text("precious")
    command = ["data", "convert", "people.csv", "out.db", "--client", "who"]

    assert "--overwrite" in cli(*command).mistake
    assert Path("out.db").read_text() == "precious"
    assert cli(*command, "--overwrite").status == 0
    assert len(read_clients("out.db")) == 3


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_writing_leaves_the_old_file_and_nothing_else(cli, folder, monkeypatch, number):
    Path("out.db").write_text("precious")
    serialize, seen = fedjax.serialize_and_compress, []

    def interrupted(examples):
        seen.append(examples)
        if len(seen) == 2:
            signal.raise_signal(number)
        return serialize(examples)

    monkeypatch.setattr(fedjax, "serialize_and_compress", interrupted)

    assert cli("data", "convert", "people.csv", "out.db", "--client", "who", "--overwrite").status == 130
    assert sorted(path.name for path in folder.iterdir()) == ["out.db", "people.csv"]
    assert Path("out.db").read_text() == "precious"


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
@pytest.mark.parametrize("flags", [[], ["--partition=iid", "--clients=2"]], ids=["writing", "dealing"])
def test_running_out_of_room_leaves_nothing(cli, folder, flags):
    import resource

    write_clients("in.db", {b"%d" % n: {"x": np.frombuffer(os.urandom(2**18), np.uint8)[None]} for n in range(12)})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**19, limits[1]))
    try:
        ended = cli("data", "convert", "in.db", "new/out.db", *flags)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    assert (ended.status, ended.out) == (75, "") and "new/out.db: " in ended.err and "Traceback" not in ended.err
    assert sorted(path.name for path in folder.iterdir()) == ["in.db", "people.csv"]


def test_progress_is_a_bar_on_a_terminal_and_lines_elsewhere(cli, monkeypatch):
    command = ["data", "convert", "people.csv", "out.db", "--client", "who", "--overwrite"]
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    assert "Writing clients: 3/3\n" in cli(*command).err

    screen = io.StringIO()
    monkeypatch.setattr(
        console, "console", lambda *_: Console(file=screen, force_terminal=True, force_interactive=True)
    )
    monkeypatch.setenv("TERM", "xterm")
    assert cli(*command, "--json").json["clients"] == 3
    assert "━" in screen.getvalue()


def test_info_shows_one_of_several_splits_but_convert_does_not_guess(cli, folder):
    write_tff(folder / "in.db", [(split, "a", example(y=1)) for split in ("all_test", "all_train", "all_train")])
    facts = cli("data", "info", "in.db", "--json").json

    assert (facts["split"], facts["splits"], facts["examples"]) == ("all_train", ["all_test", "all_train"], 2)
    assert "--split" in cli("data", "convert", "in.db", "out.db").mistake


def test_a_ragged_tff_feature_can_be_left_out(cli, folder):
    write_tff(folder / "in.db", [("train", "a", example(x=0.5, y=size, tags=[7] * size)) for size in (2, 3)])

    assert "--features" in cli("data", "info", "in.db").mistake
    assert cli("data", "convert", "in.db", "out.db", "--features", "x", "--json").json["examples"] == 2
    assert read_clients("out.db") == [(b"a", {"x": [0.5, 0.5], "y": [2, 3]})]
