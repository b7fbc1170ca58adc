"""Choosing the embedding tables that travel by row, and telling the user of each one that cannot."""

import logging
import math
from collections.abc import Iterable

from device_runtime.specs import Weight
from exporters.tracing.step import Trace
from exporters.tracing.tables import Table, tables_in
from host import figures
from host.packager.spec import Analysis, BundleSpec

logger = logging.getLogger(__name__)


def by_row(spec: BundleSpec, analysis: Analysis, training: Trace, weights: Iterable[Weight]) -> list[Table]:
    """Return the tables among the uploaded `weights` whose untouched rows need not travel."""
    trained = {weight.name for weight in weights if weight.kind == "shared" and weight.is_uploaded}
    chosen = []
    for table in tables_in(training, trained, analysis.step.optimizer):
        if reason := _why_whole(spec, analysis, table):
            size = figures.size(4 * math.prod(table.shape))
            logger.warning("The table %r travels whole, %s each way, since %s", table.name, size, reason)
        else:
            chosen.append(table)
    return chosen


def marked(weights: Iterable[Weight], tables: Iterable[Table]) -> tuple[Weight, ...]:
    names = {table.name for table in tables}
    return tuple(weight.replace(by_row=True) if weight.name in names else weight for weight in weights)


def _why_whole(spec: BundleSpec, analysis: Analysis, table: Table) -> str | None:
    if analysis.is_noised or spec.privacy:
        cover = "noise must cover" if analysis.is_noised else "a secure sum must mask"
        return (
            f"{cover} every row to hide which ones a device has used; to send less, make it smaller, as by hashing "
            "its ids, or list it under model.local or model.frozen"
        )
    if not table.rests:
        return (
            "the optimizer moves every row in each step; to send only the rows that a device uses, give the optimizer "
            f'param_groups: [{{params: ["{table.name}"], weight_decay: 0}}]'
        )
    return None
