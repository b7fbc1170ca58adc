"""The files that a run leaves when it stops: its last model, its best model, its table and its report.

The emulator and the service both write them from what was saved, in two steps. The last model comes first, so that a
slow or failing evaluation cannot cost it.
"""

import csv
import io
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from device_runtime.errors import EdgeError
from device_runtime.files import write_atomically
from device_runtime.tensors import Tensors
from host.records import RoundRecord, seeded_noise_in
from host.reporting import ReportedRun, write_report
from host.rounds.run import Score
from host.store.folder import RunFolder
from host.store.names import BEST, MODEL, REPORT, TABLE

logger = logging.getLogger(__name__)

MAX_STATS = 256
"""The most columns of statistics in the table. Devices name their own, and could otherwise widen it without end."""

# Where a spreadsheet might see a formula begin. Many split at semicolons or tabs, and then ignore our quotes.
_FORMULA = re.compile(r'(?:^|(?<=[,;\t\r\n]))(?=[ "]*[=+@-])')


def write_last_model(
    folder: RunFolder, weights: Tensors, history: Sequence[RoundRecord], score: Score
) -> tuple[dict[str, float] | None, RoundRecord | None]:
    """Write the last version, and return its scores on the test data.

    If the history lacked those scores, also return its last record with them, which the caller must save.
    """
    folder.write_model(weights, MODEL, seeded_noise_in(history))
    if history and history[-1].metrics is not None:
        return history[-1].metrics, None
    metrics = score(weights)
    return metrics, history[-1].replace(metrics=metrics) if history and metrics is not None else None


def write_results(folder: RunFolder, run: ReportedRun, weights_of: Callable[[int], Tensors]) -> None:
    """Write all the results but the last model."""
    if best := run.summary.best:
        folder.write_model(weights_of(best.version), BEST, seeded_noise_in(run.history))
    else:
        with suppress(OSError):  # A rollback can leave a run without the best version that it had.
            (folder.path / BEST).unlink()
    write_table(folder.path / TABLE, run.history)
    write_report(folder.path / REPORT, run)


def write_table(path: Path, history: Sequence[RoundRecord]) -> None:
    """Write a CSV row for each round, with a column for each value, named by its path, such as `metrics.loss`."""
    rows = [dict(_cells(record.model_dump(exclude={"sizing"}))) for record in history]
    columns = _columns(rows)
    write_csv(path, [columns, *(map(row.get, columns) for row in rows)])


def write_csv(path: Path, rows: Iterable[Iterable[object]]) -> None:
    table = io.StringIO()
    csv.writer(table).writerows(map(_inert, row) for row in rows)
    try:
        write_atomically(path, table.getvalue().encode(errors="replace"))
    except EdgeError as error:  # On Windows, a spreadsheet locks the file that it shows.
        logger.warning(f"{path.name} is out of date: {error}")


def _cells(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _cells(value, f"{prefix}{key}.")
        elif prefix.endswith("intervals."):
            yield from zip((f"{prefix}{key}.low", f"{prefix}{key}.high"), value, strict=True)
        elif value is not None:
            yield prefix + key, value


def _columns(rows: Iterable[dict[str, Any]]) -> list[str]:
    """Return the columns in the order of the record's fields, and within a field in order of appearance."""
    names = dict.fromkeys(name for row in rows for name in row) or {"version": None}
    surplus = set([name for name in names if name.startswith("stats.")][MAX_STATS:])
    fields = list(RoundRecord.model_fields)
    return sorted((name for name in names if name not in surplus), key=lambda name: fields.index(name.split(".")[0]))


def _inert(value: object) -> object:
    """Quote any text that a spreadsheet would run as a formula."""
    return _FORMULA.sub("'", value) if isinstance(value, str) else value
