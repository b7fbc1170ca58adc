"""The Python device against the shared vectors of analytics and of private scores."""

import numpy as np
import pytest

from device_runtime.columns import Encoding
from device_runtime.components.tally import COUNTS, Tally
from device_runtime.data.encoding import encode
from device_runtime.data.examples import ArraySource, records_in_memory
from device_runtime.errors import ConfigError
from device_runtime.interfaces import Context, ContextKey, Signal, batch_of
from device_runtime.privacy.dp_sgd import DPSGD
from device_runtime.privacy.scores import PrivateScores
from tests.vectors.notation import read


def cases(group):
    return pytest.mark.parametrize("case", read("analytics")[group], ids=lambda case: case["name"])


@cases("cells")
def test_cells(case):
    records = records_in_memory([{"c": cell} for cell in case["cells"]], "the records")
    np.testing.assert_array_equal(encode(records, "cells", Encoding(**case["encoding"])).values, case["expected"])


@cases("tallies")
def test_tallies(case):
    ctx = Context({ContextKey.DATA_SOURCE: ArraySource(batch_of({"cells": case["cells"]}, {}))})
    counts = Tally(**case["args"]).execute(None, ctx, Signal()).data[COUNTS]
    np.testing.assert_allclose(counts, case["counts"], atol=1e-6)


@cases("scores")
def test_scores(case):
    vector = PrivateScores(**case["terms"]).vector(case["totals"], case["examples"])
    np.testing.assert_allclose(vector, case["vector"], atol=1e-6)


@cases("score_noise")
def test_score_noise(case):
    terms = DPSGD(clip_norm=1, **{key: case[key] for key in ("sample_rate", "noise_multiplier", "steps")})
    assert terms.score_noise == pytest.approx(case["noise"], rel=1e-6)


@pytest.mark.parametrize("question", [{"type": "raw"}, {"type": "buckets", "buckets": 10**9}])
def test_a_question_that_is_unknown_or_too_large_is_refused(question):
    with pytest.raises(ConfigError, match="`questions`"):
        Tally([question])
