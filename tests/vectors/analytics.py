"""Cells, the counts of an analysis, and private scores. The answers are worked by hand, or from closed forms."""

import hashlib
from math import exp, log, sqrt

import numpy as np

NO_AMOUNT = -(2.0**127)
GAP, TEXT, WHOLE, FRACTION = range(4)
BYTES = 4


def _described(kind, amount, key):
    hashed = 1 + int.from_bytes(hashlib.sha256(key.encode()).digest()[:4], "little") % (2**24 - 1) if key else 0
    return [kind, amount, hashed, *key.encode()[:BYTES].ljust(BYTES, b"\0")]


def _cells():
    cases = {
        "gaps": {"": (GAP, NO_AMOUNT, ""), " N/A": (GAP, NO_AMOUNT, ""), "?": (GAP, NO_AMOUNT, "")},
        "text": {" BR": (TEXT, NO_AMOUNT, "br"), "Été": (TEXT, NO_AMOUNT, "été"), "1,500": (TEXT, NO_AMOUNT, "1,500")},
        "numbers": {7: (WHOLE, 7, "7"), -0.25: (FRACTION, -0.25, "-0.25"), 0: (WHOLE, 0, "0")},
        "numbers as text": {"007": (WHOLE, 7, "7"), "3,5": (FRACTION, 3.5, "3.5"), "1e3": (WHOLE, 1000, "1e3")},
        "numbers too large": {"1e99": (WHOLE, 2.0**126, "1e99"), "-1e999": (TEXT, NO_AMOUNT, "-1e999")},
    }
    encoding = {"dtype": "float32", "rules": [{"type": "cell", "column": "c", "bytes": BYTES}]}
    for name, cells in cases.items():
        expected = np.array([_described(*each) for each in cells.values()], np.float32)
        yield {"name": name, "encoding": encoding, "cells": list(cells), "expected": expected}


def _spelling(*marks):
    counts = np.zeros((2, 3, 2, 16))
    for slot, gain, spelt in marks:
        for place, byte in enumerate(spelt):
            counts[slot, place, 0, byte >> 4] = counts[slot, place, 1, byte & 15] = gain
    return counts.reshape(-1)


def _tallies():
    """Each record has an amount, a hash and three bytes."""
    cells = np.array([[1, 13, 97, 0, 0], [2, 13, 97, 0, 0], [9, 24, 98, 99, 100], [NO_AMOUNT, 0, 0, 0, 0]], np.float32)
    bins, spelling = {"type": "bins", "edges": [0, 2, 5]}, {"type": "spelling", "at": 1, "buckets": 10, "bytes": 3}
    cases = {
        "bins of a device with few records": ([bins | {"most": 8}], [1 / 8] * 4),
        "bins of a device with too many": ([{"type": "bins", "edges": [2], "most": 2}], [0.5, 0.5]),
        "bins that count once": ([{"type": "bins", "edges": [2, 100]}], [sqrt(0.5), sqrt(0.5), 0]),
        "a size, and a weight": ([{"type": "size", "edges": [2, 4, 5], "weight": 0.5}], [0, 0, 0.5, 0]),
        "moments": ([{"type": "moments", "bounds": [0, 4], "most": 4}], [0.5 / sqrt(32), -0.5 / sqrt(32)]),
        "buckets": ([{"type": "buckets", "at": 1, "buckets": 5}], np.array([1, 0, 0, 1, 1]) / sqrt(3)),
        "values": ([{"type": "values", "at": 1, "hashes": [0, 13, 5], "most": 4}], [0.25, 0.25, 0.5, 0]),
        "a faint spelling": ([spelling | {"wanted": [7, 3], "gains": [1, 0.25]}], _spelling((1, 0.25, b"a\0"))),
        "spellings that are clipped": (
            [spelling | {"wanted": [4, 3], "gains": [1, 0.5]}],
            _spelling((0, 1, b"bcd"), (1, 0.5, b"a\0")) / sqrt(7),
        ),
        "two questions": ([{"type": "bins", "edges": [], "most": 5}, bins | {"most": 4}], [0.8, *[0.25] * 4]),
    }
    for name, (questions, counts) in cases.items():
        args = {"questions": [{"at": 0, "weight": 1.0} | each for each in questions]}
        yield {"name": name, "args": args, "cells": cells, "counts": np.array(counts, np.float32)}
    yield {"name": "no records", "args": args, "cells": cells[:0], "counts": np.zeros(5, np.float32)}


def _scores():
    ratios = [{"name": "loss", "bounds": [0, 4], "size": 1}, {"name": "accuracy", "bounds": [0, 1], "size": 1}]
    terms = {"share": 0.1, "metrics": [*ratios, {"name": "f1", "bounds": None, "size": 3}]}
    cases = {
        "within bounds": ([4, 4], [3, 4], [1, 2, 4], [1, -0.5, 0.5, *(np.array([1, 2, 4]) / sqrt(48))]),
        "beyond them": ([99, 4], [-1, 4], [0, 30, 40], [1, 1, -1, 0, 0.6, 0.8]),
        "not finite": ([np.nan, 4], [0, 0], [np.inf, 1, 1], [1, 1, 1, 0, 0, 0]),
        "no label counts": ([0, 0], [0, 0], [0, 0, 0], [0] * 6),
    }
    for name, (*totals, vector) in cases.items():
        totals = {metric["name"]: np.array(each, float) for metric, each in zip(terms["metrics"], totals, strict=True)}
        yield {"name": name, "terms": terms, "totals": totals, "examples": 4, "vector": np.float32(vector) / 2}


def _score_noise():
    """Without sampling, a task is one Gaussian release. With it, the lowest order, 1.1, asks the most noise."""
    yield {"name": "no sampling", "sample_rate": 1.0, "noise_multiplier": 3.0, "steps": 4, "noise": 1.5}
    points, weights = np.polynomial.hermite_e.hermegauss(80)
    moment = sum(w * (0.95 + 0.05 * exp(x - 0.5)) ** 1.1 for x, w in zip(points, weights, strict=True)) / weights.sum()
    noise = round(sqrt(1.1 / (2 * 20 * log(moment) / 0.1)), 8)
    yield {"name": "sampling", "sample_rate": 0.05, "noise_multiplier": 1.0, "steps": 20, "noise": noise}


def make():
    groups = {"cells": _cells(), "tallies": _tallies(), "scores": _scores(), "score_noise": _score_noise()}
    return {name: list(cases) for name, cases in groups.items()}
