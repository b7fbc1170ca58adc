"""The passes of an analysis: what each asks, given the noised answers to those before it.

1. `look` finds how many records devices have, which columns are numbers, their powers of two, and the common hashes.
2. `narrow` finds each range, and spells each common value.
3. `measure` counts within those ranges, and counts those values.

Nothing here sees a device's data, or a sum without its noise. So choosing the next questions costs no privacy, and the
whole costs what its passes add up to. A pass is left out if the job already says all that it would find.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from device_runtime.cells import category_key
from device_runtime.columns import AMOUNT, HASH, CellKind, CellRule, Encoding
from device_runtime.components.tally import Bins, Buckets, Moments, Question, Size, Spelling, Values
from device_runtime.data.encoding import cell_hash
from device_runtime.tensors import Array
from edge_sdk.analytics import numbers, texts
from edge_sdk.analytics.answers import Answer
from edge_sdk.analytics.statistics import ColumnStatistics, Estimate, NoStatistics
from edge_sdk.job.analysis import AnalysisSettings, ColumnHint

_SIZES = sorted({math.floor(2 ** (step / 4)) for step in range(81)})
"""The largest size in each bin of devices' sizes."""
_COVERED = 0.9
"""The share of the devices whose records all count in full."""
_MAX_SPELLINGS = 512
_RANGE_SHARE = 3
"""To find a range takes as much of a pass as to spell so many values."""
_EVERYONE = ""

Key = tuple[str, str]
"""A question's column, and what it asks of that."""


class Pass(NamedTuple):
    name: str
    encoding: Encoding
    questions: list[Question]
    """Their squared weights add up to 1."""


class Sums(NamedTuple):
    """What a pass gives: the noised sum of the devices' updates."""

    counts: Array
    deviation: float
    devices: int


class Findings(NamedTuple):
    devices: int
    examples: Estimate
    max_examples: int
    statistics: dict[str, ColumnStatistics]


def passes_for(columns: Mapping[str, ColumnHint], settings: AnalysisSettings) -> int:
    """Return the most passes that an analysis will make."""
    return 3 if not all(hint.is_complete for hint in columns.values()) else 1 if settings.max_examples else 2


@dataclass
class _Draft:
    """A pass while its questions are being chosen."""

    name: str
    rules: list[CellRule] = field(default_factory=list)
    questions: dict[Key, tuple[Question, float]] = field(default_factory=dict)

    def read(self, column: str, spelt: int = 0) -> int:
        """Add a column's cells to the input, and return where they begin."""
        self.rules.append(CellRule(column=column, bytes=spelt))
        return sum(len(rule.places) for rule in self.rules[:-1])

    def ask(self, column: str, topic: str, question: Question, share: float = 1.0) -> None:
        self.questions[column, topic] = question, share


class Survey:
    def __init__(
        self, columns: Mapping[str, ColumnHint], settings: AnalysisSettings, delta: float, play: Callable[[Pass], Sums]
    ) -> None:
        self._columns, self._settings, self._delta, self._play = columns, settings, delta, play
        self._random, self._devices = np.random.default_rng(0), 0
        self._most = settings.max_examples
        self._scales = {name: numbers.Scale(*hint.range) for name, hint in columns.items() if hint.range}
        self._values = {name: list(hint.values) for name, hint in columns.items() if hint.values}

    def run(self) -> Findings:
        if passes_for(self._columns, self._settings) > 1:
            self._narrow(self._look())
        return self._measure()

    def _look(self) -> dict[Key, Answer]:
        draft = _Draft("look")
        for name, hint in self._columns.items():
            at = draft.read(name)
            if hint.is_complete:
                continue
            if hint.type != "category":
                draft.ask(name, "kinds", Bins(at=at, edges=tuple(CellKind)[1:]), 0.25)
                draft.ask(name, "powers", Bins(at=at + AMOUNT, edges=numbers.POWERS_OF_TWO))
            if hint.type != "number":
                draft.ask(name, "hashes", Buckets(at=at + HASH, buckets=texts.BUCKETS))
        if not self._most:
            draft.ask(_EVERYONE, "size", Size(edges=[size + 1 for size in _SIZES[:-1]]))
        answers = self._answers(draft)
        self._most = self._most or _usual_size(answers[_EVERYONE, "size"])
        return answers

    def _narrow(self, first: Mapping[Key, Answer]) -> None:
        draft, unknown = _Draft("narrow"), [name for name, hint in self._columns.items() if not hint.is_complete]
        kinds = {name: first[name, "kinds"].stands_out(4) for name in unknown if (name, "kinds") in first}
        worded = [
            name for name in unknown if name not in kinds or (kinds[name][CellKind.TEXT] and (name, "hashes") in first)
        ]
        most = min(texts.MAX_VALUES, max(_MAX_SPELLINGS // max(len(worded), 1), 2))
        for name in unknown:
            if name in worded:
                self._values[name] = []
                if spelling := texts.spelling_for(first[name, "hashes"], 0, most):
                    at = draft.read(name, spelling.bytes) + HASH
                    draft.ask(name, "spelling", spelling.replace(at=at), len(spelling.wanted))
            elif edges := numbers.finer_edges(first[name, "powers"]):
                draft.ask(name, "fine", Bins(at=draft.read(name) + AMOUNT, edges=edges), _RANGE_SHARE)
        for (name, _), answer in self._answers(draft).items() if draft.questions else ():
            question, _ = draft.questions[name, "spelling" if name in worded else "fine"]
            if isinstance(question, Spelling):
                self._values[name] = texts.values_in(question, answer)
            elif isinstance(question, Bins):
                is_whole = kinds[name][CellKind.WHOLE] and not kinds[name][CellKind.FRACTION]
                if scale := numbers.scale_of(first[name, "powers"], question.edges, answer, is_whole=bool(is_whole)):
                    self._scales[name] = scale

    def _measure(self) -> Findings:
        draft, most = _Draft("measure"), self._most or 1
        draft.ask(_EVERYONE, "records", Bins(edges=(), most=most))
        for name, hint in self._columns.items():
            at = draft.read(name)
            if scale := self._scales.get(name):
                draft.ask(name, "histogram", Bins(at=at + AMOUNT, edges=scale.edges, most=most))
                draft.ask(name, "moments", Moments(at=at + AMOUNT, bounds=scale.bounds, most=most))
            elif name in self._values:
                hashes = (0, *(cell_hash(category_key(value)) for value in self._values[name]))
                draft.ask(name, "values", Values(at=at + HASH, hashes=hashes, most=most))
                if not hint.values:
                    draft.ask(name, "holders", Values(at=at + HASH, hashes=hashes), 0.7 if hashes[1:] else 0.01)
        answers = self._answers(draft)
        examples = answers[_EVERYONE, "records"].draws()[:, 0].clip(0)
        deviations = texts.deviations_for(self._delta, sum(map(len, self._values.values())))
        found: dict[str, ColumnStatistics] = dict.fromkeys(self._columns, NoStatistics())
        for name, scale in self._scales.items():
            found[name] = numbers.statistics_of(scale, examples, answers[name, "histogram"], answers[name, "moments"])
        for name, values in self._values.items():
            holders = answers.get((name, "holders"))
            found[name] = texts.statistics_of(values, examples, answers[name, "values"], holders, deviations)
        return Findings(self._devices, Estimate.of(examples), most, found)

    def _answers(self, draft: _Draft) -> dict[Key, Answer]:
        """Play a pass, and return each question's answer in its own units."""
        whole = sum(share for _, share in draft.questions.values())
        questions = [each.replace(weight=math.sqrt(share / whole)) for each, share in draft.questions.values()]
        sums = self._play(Pass(draft.name, Encoding(dtype="float32", rules=draft.rules), questions))
        self._devices, answers = sums.devices, {}
        parts = np.split(sums.counts, np.cumsum([question.size for question in questions])[:-1])
        for key, question, counts in zip(draft.questions, questions, parts, strict=True):
            unit = (question.most or 1) / question.weight
            answers[key] = Answer(counts * unit, sums.deviation * unit, self._settings.min_devices - 1, self._random)
        return answers


def _usual_size(sizes: Answer) -> int:
    """Return the number of records that most devices do not pass. Each device's noise is sized for so many."""
    devices = np.cumsum(sizes.counts * sizes.stands_out(3.5))
    return _SIZES[int(np.searchsorted(devices, _COVERED * devices[-1]))]
