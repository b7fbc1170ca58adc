"""The audit of an analysis: a canary's records go through as many passes as it would make, on the job's own terms."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from device_runtime.client.runtime import DeviceOptions
from device_runtime.columns import AMOUNT, CellRule, Encoding
from device_runtime.components.tally import COUNTS, Moments
from device_runtime.data import ArraySource
from device_runtime.data.encoding import encode
from device_runtime.data.examples import records_in_memory
from device_runtime.interfaces import batch_of
from device_runtime.privacy.accounting import mu_for
from device_runtime.tensors import Tensors
from edge_sdk.analytics.passes import INPUT, Terms, guarantee_in, job_for, package_pass
from edge_sdk.analytics.run import columns_of
from edge_sdk.analytics.survey import Pass, passes_for
from edge_sdk.job import Job
from edge_sdk.privacy.audit.games import Game, GameSetup
from edge_sdk.privacy.audit.run import entropy_from, judge
from edge_sdk.privacy.audit.verdict import AuditVerdict
from host.home import signing_key
from host.privacy.statement import Statement
from host.store.names import BUNDLE

_RECORDS = 100
_ASKED = Pass(
    "audit",
    Encoding(dtype="float32", rules=(CellRule(column="canary"),)),
    # At full weight the answers together pass the clip norm, so the clipping is on trial too.
    [Moments(at=AMOUNT, bounds=(-1, 1), most=1)] * 9,
)
_NUMBERS = {1: 1e6, -1: -0.5}
"""The moments of these two point opposite ways, so once they are clipped no two devices could differ more."""


class _Records:
    """A device with many copies of the number that goes with the canary's sign."""

    def __init__(self) -> None:
        self.sign, self._cells = 0, {}
        for sign, number in _NUMBERS.items():
            records = records_in_memory({"canary": np.full(_RECORDS, number)}, "the canary")
            self._cells[sign] = encode(records, INPUT, _ASKED.encoding).values

    @property
    def data(self) -> ArraySource:
        return ArraySource(batch_of({INPUT: self._cells[self.sign]}, {}) if self.sign else None)

    def projection(self, tensors: Tensors, sign: int) -> float:
        return float(tensors[COUNTS].sum())


class _EveryPass:
    """The game of one pass, played once for each. Its claim is that of the very ε which the analysis would report."""

    def __init__(self, game: Game, terms: Terms) -> None:
        self._game, self.claim = game, mu_for(terms.spent(terms.passes).epsilon, terms.delta)
        self.signs: Sequence[int] = [1] * terms.passes

    def score(self, is_present: bool) -> float:
        return sum(self._game.score(is_present) for _ in self.signs)


def audit_analysis(job: Job, trials: int, seed: int | None = None) -> AuditVerdict:
    terms = Terms.of(job, passes_for(columns_of(job), job.analysis))
    devices = job.analysis.devices or max(terms.secure.min_survivors or 2 if terms.secure else 2, 2)
    one = job_for(job, _ASKED, terms.settings(devices), devices)
    statement = Statement(guarantee_in(one))
    with tempfile.TemporaryDirectory(prefix="edge-sdk-audit-") as scratch:
        bundle = package_pass(one, _ASKED, Path(scratch, BUNDLE), signing_key())
        setup = GameSetup(bundle, statement, one.federation, DeviceOptions(), entropy_from(seed))
        game = setup.game_of(_Records(), Path(scratch, "cache"))
        return judge(_EveryPass(game, terms), statement, trials)
