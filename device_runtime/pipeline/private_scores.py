"""Scoring a version for a private update to carry. `privacy.scores` says how the scores are bounded and paid for.

Whether scoring fails can depend on the data. So a failure gives zeros, as no examples would, and training goes on.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np

from device_runtime.bundle.manifest import Manifest
from device_runtime.data.examples import ArraySource, all_examples
from device_runtime.failures import Aborted, failure_of
from device_runtime.interfaces import Context, ContextKey, Dataset, collated, take
from device_runtime.privacy.dp_sgd import DPSGD
from device_runtime.privacy.scores import SCORES, PrivateScores
from device_runtime.tensors import Array, Tensors

Totals = Callable[[Context], Tensors]
"""A function that returns the scorecard's totals on the test examples of the context's data source."""

_log = logging.getLogger(__name__)


def private_scores(manifest: Manifest, totals: Totals, ctx: Context) -> Array:
    """Return the device's scores as a vector of norm at most 1 or, under DP-SGD, as a noised sum over examples."""
    terms, guarantee = manifest.private_scores, manifest.privacy
    assert terms
    if not isinstance(guarantee, DPSGD):
        return _vector(terms, totals, ctx)
    ctx[ContextKey.RANDOMNESS] = randomness = ctx[ContextKey.RANDOMNESS].secret()
    zeros = {SCORES: np.zeros(terms.size, np.float32)}
    return guarantee.noise_scores(_each(terms, totals, ctx), zeros, randomness.key("noise of the scores"))[SCORES]


def _vector(terms: PrivateScores, totals: Totals, ctx: Context) -> Array:
    try:
        if examples := _held_back(ctx).size():
            return terms.vector(totals(ctx), examples)
    except Aborted:
        pass
    except Exception as error:
        _log.warning("scoring failed, so the update carries no score: %s", failure_of(error).text)
    return np.zeros(terms.size, np.float32)


def _each(terms: PrivateScores, totals: Totals, ctx: Context) -> Iterator[Tensors]:
    """Yield the vector of each held-back example, which is scored alone so that it affects no other's."""
    rows = []
    with suppress(Exception):  # Training has met the same fault in the data, and has noted it.
        if size := (dataset := _held_back(ctx)).size():
            examples = all_examples(dataset)
            rows = [collated(take(examples, row)) for row in np.arange(size)[:, None]]
    for row in rows:
        ctx[ContextKey.DATA_SOURCE] = ArraySource(None, row)
        yield {SCORES: _vector(terms, totals, ctx)}


def _held_back(ctx: Context) -> Dataset:
    return ctx[ContextKey.DATA_SOURCE].get_dataset("test", ctx)
