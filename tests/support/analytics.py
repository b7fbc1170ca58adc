"""A small table with numbers, text and gaps, and what an analysis with next to no noise must find in it."""

import csv

import numpy as np
import pytest

from device_runtime.data.encoding import encode
from device_runtime.data.examples import records_in_memory
from edge_sdk.analytics.survey import Sums, Survey
from edge_sdk.job.analysis import AnalysisSettings

HOSTILE = "=<img src=x onerror=alert(1)>"
COLUMNS = ["age", "spend", "latitude", "city", "plan"]
ROWS = 10


def records(devices):
    """Device 0 alone holds the city `alone`, in half of its records."""
    random, size = np.random.default_rng(0), devices * ROWS
    rows = {
        "user": np.arange(size) // ROWS,
        "age": random.integers(18, 64, size),
        "spend": np.where(random.random(size) < 0.6, 0, random.uniform(1, 500, size).round(2)),
        "latitude": np.where(random.random(size) < 0.2, np.nan, random.uniform(-34, -33, size).round(3)),
        "city": random.choice(["São Paulo", "Leeds", HOSTILE], size),
        "plan": random.choice(["Free", "Paid"], size, p=[0.7, 0.3]),
    }
    rows["city"][: ROWS // 2] = "alone"
    return rows


def write_table(path, rows, device=None):
    with path.open("w", newline="", encoding="utf-8") as file:
        own = (row for row in zip(*rows.values(), strict=True) if device in (None, row[0]))
        csv.writer(file).writerows([list(rows), *own])
    return path


def survey_of(rows, deviation, seed, **keys):
    """Plays each pass in this process, with no coordinator, and NumPy's noise."""
    settings, random = AnalysisSettings(**{"columns": COLUMNS} | keys), np.random.default_rng(seed)

    def play(asked):
        cells = encode(records_in_memory(rows, "rows"), "cells", asked.encoding).values.astype(float)
        devices = np.split(cells, len(cells) // ROWS)
        total = sum(np.concatenate([each.answer(own) for each in asked.questions]) for own in devices)
        return Sums(random.normal(total, deviation), deviation, len(devices))

    return Survey(settings.columns, settings, 1e-6, play).run()


def assert_finds_what_is_there(found, rows):
    for name in "age", "spend", "latitude":
        column, values = found[name], rows[name][~np.isnan(rows[name])]
        clamped, margin = values.clip(*column["range"]), 0.02 * np.ptp(values)
        assert np.mean(clamped == values) > 0.75
        assert column["count"]["value"] == pytest.approx(len(values), abs=1)
        assert column["mean"]["value"] == pytest.approx(clamped.mean(), abs=margin)
        assert column["std"]["value"] == pytest.approx(clamped.std(), abs=margin)
        for share, quantile in column["quantiles"].items():
            assert quantile["low"] - margin <= np.quantile(clamped, float(share)) <= quantile["high"] + margin
    for each in found["age"]["histogram"]:
        inside = (each["low"] <= rows["age"]) & (rows["age"] <= each["high"])
        assert each["count"]["value"] == pytest.approx(inside.sum(), abs=1)
    for name in "city", "plan":
        counts = {value.lower(): np.sum(rows[name] == value) for value in {*rows[name]} - {"alone"}}
        assert {each["value"]: each["count"]["value"] for each in found[name]["values"]} == pytest.approx(counts, abs=1)
