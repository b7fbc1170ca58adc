"""Learning a column's rule from rows that the host may see, which is what `columns: auto` does for each."""

import logging
import math
import re
from functools import cached_property

import numpy as np

from device_runtime.cells import GAPS, DateFormat, category_key, moment_in
from device_runtime.columns import MAX_VALUES, CategoryRule, DatePart, DateRule, NumberRule, Rule
from device_runtime.data.encoding import keys_in, rescaled
from device_runtime.data.records import Records, distinct
from device_runtime.data.table import Mark, read_number
from device_runtime.errors import DataError
from device_runtime.tensors import Array

logger = logging.getLogger(__name__)

MOST_PROPOSED = 100
"""The most values of a category that a proposal lists. The rarer ones share the place for unknown values."""

_FEW = 20
_SKEWED = 3.0
_MARKS: tuple[Mark, ...] = (".", ",")
_ID_NAME = re.compile(r"(^|[\W_])(id|Id|ID)$|[a-z](Id|ID)$")
_CODE = re.compile(r"0[0-9]+")
_VERSION = re.compile(r"(?!([0-9]{2}\.){2}[0-9]{2}$)[0-9]+(\.[0-9]+){2}")
_WITH_UNIT = re.compile(r"-?[$€£¥₹] ?-?[0-9][0-9., ]*|-?[0-9][0-9., ]*[-%$€£¥₹]|\([0-9][0-9., ]*\)")
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_LIKE_A_DATE = re.compile(
    r"([a-z]+,? )?([0-9]{1,4}(?P<by>[-/.])[0-9]{1,2}(?P=by)[0-9]{1,4}|"
    rf"[0-9]+[-. ]+{_MONTH}[-., ]+[0-9]+|{_MONTH}\.? [0-9]+,? [0-9]+)([t, ].*)?"
)


class Column:
    """One column of a table, of which only the `rows` that train decide any statistic."""

    def __init__(self, records: Records, name: str, rows: Array | slice) -> None:
        self._records, self._name, self._rows = records, name, rows

    @cached_property
    def _counts(self) -> dict[str, int]:
        """How many training rows have each category key that is not a gap."""
        keys, indices = keys_in(self._records, self._name)
        counts = np.bincount(indices[self._rows], minlength=len(keys)).tolist()
        return {key: count for key, count in zip(keys, counts, strict=True) if count and key not in GAPS}

    @cached_property
    def _spellings(self) -> dict[str, str]:
        """Each key as a training row first writes it."""
        cells, _ = distinct(self._records.cells(self._name).values[self._rows])
        return {
            category_key(cell): cell.strip() if isinstance(cell, str) else category_key(cell) for cell in cells[::-1]
        }

    def proposed(self) -> Rule | None:
        """Return the rule that suits the column, or None if a model could learn nothing from it."""
        counts = self._counts
        if not counts:
            return self._left_out("it is empty")
        filled, words = sum(counts.values()), [key for key in counts if not _is_number(key, self._spellings[key])]
        is_code = _ID_NAME.search(self._name) or any(map(_CODE.fullmatch, self._spellings.values()))
        is_code = is_code or (not words and self._is_lost_in_float32())
        if not (words or is_code):
            return self._number()
        if sum(counts[key] for key in words if _LIKE_A_DATE.fullmatch(key)) > filled / 2 and (date := self._date()):
            return date
        if words and all(map(_WITH_UNIT.fullmatch, words)):
            example = f"{self._spellings[words[0]]!r:.60}"
            raise self._unsure(f"{example} has a unit, or an accountant's sign; save plain numbers", "{type: category}")
        # Words among numbers are slips, which reading the numbers reports, unless all repeat, as 0, 1, 2 and 3+ may.
        is_scale = len(counts) <= min(_FEW, filled / 3) and all(counts[key] > 1 for key in words)
        if sum(counts[key] for key in words) < filled / 2 and not (is_code or is_scale):
            return self._number()
        if len(counts) > max(_FEW, filled / 2):
            return self._left_out("nearly every row has a value of its own")
        if len(counts) > MOST_PROPOSED:
            logger.warning(
                f"The column {self._name!r:.60} has {len(counts):,} values, and all but the commonest {MOST_PROPOSED} "
                "count as unknown; to tell them apart, give it a rule such as {type: hash, buckets: 10000}"
            )
        return self._category(MOST_PROPOSED)

    def with_values(self) -> CategoryRule:
        if len(self._counts) > MAX_VALUES:
            raise DataError(
                f"{self._records.origin}, column {self._name!r}: has {len(self._counts):,} values, and a category's "
                f"limit is {MAX_VALUES:,}; list the commonest under `values`, or use `type: hash`"
            )
        return self._category(MAX_VALUES)

    def standardised(self, rule: NumberRule) -> NumberRule:
        values = rescaled(self._amounts, rule)
        if not len(values := values[~np.isnan(values)]):
            raise DataError(f"{self._records.origin}, column {self._name!r}: has no number to learn from; remove it")
        std = float(values.std()) if np.ptp(values) else 1.0
        return rule.replace(mean=_rounded(float(values.mean()), std), std=_rounded(std, std))

    @cached_property
    def _amounts(self) -> Array:
        return self._records.amounts(self._name).values[self._rows]

    def _is_lost_in_float32(self) -> bool:
        """Whether the numbers are too close for their size to serve as amounts, as long serial numbers are."""
        values = self._amounts[~np.isnan(self._amounts)]
        return bool(0 < np.ptp(values) < 1e-6 * np.abs(values).max())

    def _number(self) -> NumberRule:
        values = rescaled(self._amounts[~np.isnan(self._amounts)], NumberRule(column=self._name))
        std = float(values.std()) if np.ptp(values) else 1.0
        # Standardising a long tail would squeeze most values together, and leave a few that are huge.
        is_skewed = abs(np.mean(((values - values.mean()) / std) ** 3)) > _SKEWED and len(self._counts) > _FEW
        is_skewed &= np.median(values) != 0  # Where most are zero, a logarithm would say little but which are not.
        fill = _rounded(float(np.median(values)), 1e-3 * std)
        return self.standardised(NumberRule(column=self._name, fill=fill, log=bool(is_skewed)))

    def _category(self, most: int) -> CategoryRule:
        commonest = sorted(self._counts, key=lambda key: (-self._counts[key], key))[:most]
        return CategoryRule(column=self._name, values=tuple(self._spellings[key] for key in sorted(commonest)))

    def _date(self) -> DateRule | None:
        """Return the rule for a column that looks like dates, or None if it is rather one of versions, as 1.2.3 is."""
        forms: tuple[DateFormat, ...] = ("ymd", "dmy", "mdy")
        read = {form: [moment_in(key, form) for key in self._counts] for form in forms}
        form = max(forms, key=lambda each: sum(map(bool, read[each])))
        example = f"{self._spellings[next(iter(self._counts))]!r:.60}"
        if not (moments := list(filter(None, read[form]))):
            if any(map(_VERSION.fullmatch, self._counts)):
                return None
            raise self._unsure(f"{example} looks like a date; save dates as 2024-01-31", "{type: category}")
        if form == "dmy" and sum(map(bool, read["mdy"])) == len(moments):
            raise self._unsure(f"{example} may begin with the day or the month", "{type: date, format: dmy} or mdy")
        parts: list[DatePart] = ["year"] if len({moment.day.year for moment in moments}) > 1 else []
        parts += ["month", "weekday"]
        parts += ["hour"] if len({moment.hour for moment in moments}) > 1 else []
        return DateRule(column=self._name, format=form, parts=tuple(parts))

    def _left_out(self, reason: str) -> Rule | None:
        logger.warning(f"The column {self._name!r:.60} is left out, since {reason}; to use it, give it a rule")
        return None

    def _unsure(self, problem: str, rule: str) -> DataError:
        return DataError(
            f"{self._records.origin}, column {self._name!r}: {problem}; or else leave it out of data.features, or list "
            f"the columns under data.columns, the others as `auto` and this one as {rule}"
        )


def _is_number(*spellings: str) -> bool:
    return any(not math.isnan(read_number(text, mark)) for text in spellings for mark in _MARKS)


def _rounded(value: float, scale: float) -> float:
    """Round to the fourth digit of `scale`, so that a proposal is easy to read."""
    return round(value, 3 - math.floor(math.log10(scale))) + 0.0
