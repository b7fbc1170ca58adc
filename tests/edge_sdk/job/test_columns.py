"""`data.columns`: what is proposed, what may be learnt from whom, and that every user of a model encodes alike."""

import csv
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import edge_sdk
from device_runtime import EdgeError, Encoder, PersonalModel
from device_runtime.bundle.archive import Bundle
from device_runtime.columns import as_written
from edge_sdk.data import InMemoryFederatedData
from edge_sdk.job import load_job
from edge_sdk.job.data import load_data

PRIVATE = {"mode": "local", "epsilon": 8, "clip_norm": 1}
FILTERED = {"components": [{"type": "Filter.DP", "name": "dp"}], "out_filters": ["@dp"]}
RULES = {"age": {"type": "number", "fill": 30}, "town": {"type": "category", "values": ["Oslo"]}}


def people(count=60):
    random = np.random.default_rng(0)
    return [
        {
            "user": f"u{row % 6}",
            "age": None if row == 3 else int(random.integers(18, 80)),
            "town": (town := str(random.choice(["Oslo", "<b>=Lima", "NO"]))),
            "item": int(random.integers(5)),
            "seen": f"2024-{12 - row // 6:02}-20",
            "buys": "yes" if town == "Oslo" else "no",
        }
        for row in range(count)
    ]


def saved(path, records):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, records[0])
        writer.writeheader()
        writer.writerows(records)
    return path


def loaded(columns, records=None, data=(), earlier=None, **keys):
    data = {"path": records or people(), "label": "buys", "client": "user", "columns": columns} | dict(data)
    return load_data(load_job(None, {"model": "model.py:build", "data": data, **keys}), earlier)


def proposed(cells, name="a"):
    records = [{"user": 0, "buys": 0, "other": 1, name: cell} for cell in cells]
    return as_written(loaded("auto", records).encodings).get(name)


@pytest.mark.parametrize(
    ("cells", "rule"),
    [
        ([1, 2, "?", 6], {"type": "number", "fill": 2, "mean": 2.75, "std": 1.92}),
        ([5, 5], {"type": "number", "fill": 5, "mean": 5}),
        (["US", " us", "BR", "NA"], {"type": "category", "values": ["BR", "US"]}),
        ([10**11 + 1, 10**11 + 2], {"type": "category", "values": ["100000000001", "100000000002"]}),
        (["01234", "98765"], {"type": "category", "values": ["01234", "98765"]}),
        ([0, 1, "3+"] * 3, {"type": "category", "values": ["0", "1", "3+"]}),
        (["1.2.3", "1.10.0"], {"type": "category", "values": ["1.10.0", "1.2.3"]}),
        (["31/01/2024", "01/02/2024"], {"type": "date", "format": "dmy", "parts": ["month", "weekday"]}),
        (["2023-01-31 08:00", "2024-01-31 09:00"], {"type": "date", "parts": ["year", "month", "weekday", "hour"]}),
        ([f"person{row}@example.org" for row in range(30)], None),
        (["", None], None),
    ],
)
def test_a_column_gets_the_rule_that_suits_it(cells, rule):
    assert proposed(cells) == rule


def test_a_long_tail_gets_a_logarithm_and_an_id_is_no_amount():
    assert proposed([*range(40), 10**6])["log"]
    assert proposed([3, 1, 3], "shop_id") == {"type": "category", "values": ["1", "3"]}


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["01/02/2024", "03/04/2024"], "may begin with the day or the month"),
        (["Jan 31, 2024"], "save dates as 2024-01-31"),
        (["12%", "7%"], "has a unit"),
        (["12.5", "(3.75)"], "an accountant's sign"),
        ([1.5, "#DIV/0!", 7], "'#DIV/0!' is not a finite number"),
        ([*range(30), "3O"], "record 30, field 'a': '3O' is not a finite number"),
    ],
)
def test_a_column_that_could_mean_two_things_gets_a_message(cells, message):
    with pytest.raises(EdgeError, match=message):
        proposed(cells)


def test_no_test_row_decides_a_statistic():
    before = loaded("auto", data={"test_fraction": 0.3})
    changed = [each if each["user"] in before.ids else each | {"age": 999, "town": "Secret"} for each in people()]
    assert changed != people() and loaded("auto", changed, {"test_fraction": 0.3}).encodings == before.encodings
    assert loaded("auto", changed).encodings != loaded("auto").encodings


def test_a_dataset_of_clients_is_encoded_as_its_table_is():
    records = [each | {"age": each["age"] or np.nan} for each in people()]
    clients = {
        user: {
            name: np.array([each[name] for each in records if each["user"] == user]) for name in list(records[0])[1:]
        }
        for user in sorted({each["user"] for each in records})
    }
    data = {"test_fraction": 0.3}
    assert loaded("auto", InMemoryFederatedData(clients), data).encodings == loaded("auto", records, data).encodings


def test_a_folder_of_tables_is_encoded_as_each_device_would_encode_its_own(tmp_path):
    files = {
        "a": "item,kids,version,price,buys\n1234567890123456789,0,3.10,1.5,1\n1234567890123456788,1,3.1,2,0\n",
        "b": "item,kids,version,price,buys\n7,3+,,,1\n8,1,,?,0\n9,0,,,0\n",
        "c": "item;kids;version;price;buys\n7;0;4;2,25;1\n8;1;4;0,5;0\n",
    }
    for name, text in files.items():
        (tmp_path / f"{name}.csv").write_text(text)
    columns = {"item": {"type": "hash", "buckets": 10**6}, "kids": "category", "version": "category", "price": "auto"}
    data = loaded(columns, tmp_path, {"client": None, "partition": {"type": "iid", "clients": 1}})
    assert as_written(data.encodings)["version"]["values"] == ["3.1", "3.10", "4"]
    own = [Encoder(data.encodings).encode(tmp_path / f"{name}.csv") for name in files]
    for name, field in data.devices.examples.features.items():
        np.testing.assert_array_equal(field.values, np.concatenate([each[name] for each in own]))


def test_a_file_of_rules_may_encode_the_client(tmp_path):
    rules = RULES | {"user": {"type": "hash", "buckets": 9}}
    Path(tmp_path, "columns.json").write_text(json.dumps({"columns": rules}))
    assert as_written(loaded(tmp_path).encodings) == rules


def test_a_later_job_keeps_the_rules_in_their_order_unless_only_it_is_private(tmp_path):
    earlier = SimpleNamespace(encodings=loaded("auto").encodings, privacy=None, component_types=())
    later = [dict(reversed(each.items())) | {"town": "Rome"} for each in people()]
    assert loaded("auto", later, earlier=earlier).encodings == earlier.encodings
    public = saved(tmp_path / "public.csv", later)
    assert as_written(loaded(public, earlier=earlier, privacy=PRIVATE).encodings)["town"]["values"] == ["Rome"]


@pytest.mark.parametrize(
    ("columns", "keys", "message"),
    [
        ("auto", {"privacy": PRIVATE}, "auto would publish statistics .* `edge-sdk analyze` or a public table"),
        ("auto", {"privacy": {"mode": "none", "secure_aggregation": True}}, "auto would publish statistics"),
        ("auto", {"train": FILTERED}, "auto would publish statistics"),
        ({"town": "category"}, {"privacy": PRIVATE}, "the rule for 'town' would publish"),
        ({"age": {"type": "number", "standardise": True}}, {"privacy": PRIVATE}, "the rule for 'age' would publish"),
        (RULES, {"privacy": PRIVATE}, "classes: is required, since the job is private"),
        ({"age": "number"}, {}, "record 3, field 'age': the cell is a missing value; .* `fill`"),
        ({"agee": "number"}, {}, "no column 'agee'; did you mean 'age'"),
        ({"buys": "category"}, {}, "'buys' is the label"),
        ({"age": {"type": "number", "values": [1]}}, {}, "data.columns.age: values is not for a column of type number"),
        ({"town": {"type": "category", "values": ["a", " A"]}}, {}, "lists 'a' and ' A', which are read as one"),
        ({"town": {"type": "category", "values": list(range(10_001))}}, {}, "the limit is 10,000"),
        ({"item": {"type": "hash", "buckets": 10**6, "index": False}}, {}, "the limit is 20,000"),
        (RULES | {"item": {"type": "hash", "buckets": 9, "input": "x"}}, {}, "'item' is an index and 'town' is not"),
        (None, {"data": {"features": ["town"]}}, "`data.columns: auto`"),
    ],
)
def test_a_mistake_gets_a_message(columns, keys, message):
    with pytest.raises(EdgeError, match=message):
        loaded(columns, **keys)


def test_a_private_job_learns_from_a_public_table_alone(tmp_path):
    public = [{"age": 20, "town": "Rome", "buys": "no"}, {"age": 40, "town": "Rome", "buys": "yes"}]
    data = loaded(saved(tmp_path / "public.csv", public), privacy=PRIVATE)
    assert data.labels["buys"].classes == ("no", "yes") and as_written(data.encodings) == {
        "age": {"type": "number", "fill": 30, "mean": 30, "std": 10},
        "town": {"type": "category", "values": ["Rome"]},
    }
    with pytest.raises(EdgeError, match="is the devices' own data"):
        loaded(tmp_path / "public.csv", tmp_path / "public.csv", {"client": "town"}, privacy=PRIVATE)


def test_a_jobs_values_are_kept_as_they_were_typed(tmp_path):
    (tmp_path / "job.yaml").write_text("model: m.py:f\ndata: {columns: {a: {type: category, values: [NO, 3.10]}}}")
    assert load_job(tmp_path / "job.yaml").columns["a"].values == ("NO", "3.10")


class Shop(nn.Module):
    def __init__(self):
        super().__init__()
        self.items, self.head = nn.Embedding(8, 2), nn.LazyLinear(2)

    def forward(self, item, x):
        return self.head(torch.cat([x, self.items(item)], dim=1))


@pytest.mark.slow
def test_a_run_its_export_and_a_host_without_data_encode_alike(tmp_path):
    records, run = people(), tmp_path / "run"
    columns = {"age": "auto", "town": "category", "item": {"type": "hash", "buckets": 8}}
    data = {"path": saved(tmp_path / "people.csv", records), "label": "buys", "client": "user", "columns": columns}
    evaluation = {"devices": 6, "holdout_by": "time", "time_column": "seen"}
    keys = {"model": Shop, "evaluation": evaluation, "federation": {"rounds": 2}}
    result = edge_sdk.emulate(out=run, data=data, emulator={"workers": 1, "use_caching": True}, progress=False, **keys)

    # Each device's first two rows are its latest.
    model = PersonalModel.load(run)
    assert result.device_metrics["pooled"]["loss"] == pytest.approx(model.evaluate(records[:12])["loss"], rel=1e-5)
    assert "<b>=Lima" not in (run / "report.html").read_text()

    strangers = [*records[:4], {"age": "41", "town": "Unheard of", "item": "new"}]
    exported = edge_sdk.export(run, tmp_path / "model.onnx", format="onnx")
    inputs = Encoder.load(exported.path).encode(strangers)
    [outputs] = onnxruntime.InferenceSession(exported.path).run(None, inputs)
    np.testing.assert_allclose(outputs, model.predict(strangers), atol=1e-5)
    assert Encoder.load(exported.encoding).encode(strangers[-1])["x"].tolist() == inputs["x"][-1:].tolist()

    manifest = Bundle(run / "bundle.edge").manifest
    alone = {"columns": run / "columns.yaml", "label": "buys"}
    bundle = Bundle(edge_sdk.package(out=tmp_path / "alone.edge", data=alone, engines="onnx", **keys))
    assert (bundle.manifest.features, bundle.manifest.classes) == (manifest.features, ("no", "yes"))

    with pytest.raises(EdgeError, match=r"columns\.item\.buckets was 8 and is now 7"):
        edge_sdk.emulate(out=run, data=data | {"columns": columns | {"item": {"type": "hash", "buckets": 7}}}, **keys)

    grown = [*records, records[0] | {"age": 999, "town": "Rome"}]
    assert loaded(columns, grown, earlier=manifest).encodings == manifest.encodings != loaded(columns, grown).encodings


@pytest.mark.slow
def test_an_embedding_that_lacks_a_place_is_refused_before_any_device_meets_it(tmp_path):
    columns = RULES | {"item": {"type": "category", "values": list(range(8)), "index": True}}
    with pytest.raises(EdgeError, match="its input 'item'; give the embedding 9 rows"):
        edge_sdk.package(out=tmp_path / "job.edge", model=Shop, columns=columns, label="buys", classes=["no", "yes"])


def test_a_table_feeds_several_inputs_without_rules():
    inputs = {"item": {"dtype": "int64", "shape": []}, "x": {"columns": ["age", "item"]}}
    features = loaded(None, people()[4:], inputs=inputs).features
    assert {name: (each.dtype, each.shape) for name, each in features.items()} == {
        "item": ("int64", ()),
        "x": ("float32", (2,)),
    }


def test_a_file_of_rules_may_hold_statistics_and_the_label(tmp_path):
    rules = RULES | {"Buys": {"type": "category", "values": ["yes", "no", "maybe"]}}
    Path(tmp_path, "columns.json").write_text(json.dumps({"columns": rules, "epsilon": 1}))
    data = loaded(tmp_path, privacy=PRIVATE)
    assert (as_written(data.encodings), data.labels["buys"].classes) == (RULES, ("maybe", "no", "yes"))
