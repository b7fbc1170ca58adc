"""Settling a job's `data.columns`: from `auto`, a file or its own rules to the encoding of each input.

Whatever is learnt from data goes into a bundle that every device reads. So a private job learns only from a file that
it names for the purpose.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError

from device_runtime.bundle.manifest import Manifest
from device_runtime.columns import CategoryRule, DateRule, Encoding, NumberRule, Rule, TimeColumn
from device_runtime.data.delimited import folded
from device_runtime.data.records import Records
from device_runtime.data.table import Columns
from device_runtime.errors import suggest
from device_runtime.privacy.local import filter_guarantee
from device_runtime.schema import Schema, explain
from device_runtime.specs import Feature
from device_runtime.tensors import Array
from edge_sdk.data.labels import infer_classes
from edge_sdk.data.proposal import Column
from edge_sdk.data.source import RowSource, Selection
from edge_sdk.job.column_rules import AUTO, ColumnSettings
from edge_sdk.job.documents import read_document
from edge_sdk.job.loading import with_text_as_typed
from edge_sdk.job.settings import Job, JobError, Names, naming
from host import figures
from host.reporting.pipeline import without_plugins

logger = logging.getLogger(__name__)

FILE_IN_FOLDER = "columns.json"
"""What `analyze` calls its result, for which its folder may stand."""

_RULE_FILES = (".json", ".yaml", ".yml")

_Kept = Mapping[tuple[str, str], Rule]
"""An earlier bundle's rules, in order, by their input and their column."""


class TrainingRows(NamedTuple):
    """A table, and which of its rows are not kept for testing."""

    records: Records
    rows: Array | slice


class _RuleFile(Schema):
    columns: dict[str, ColumnSettings]
    classes: dict[str, Names] = {}


def settle_columns(
    job: Job, training: Callable[[], TrainingRows] | None = None, earlier: Manifest | None = None
) -> tuple[Job, dict[str, Encoding]]:
    """Return the job with any classes that its file of columns lists, and the encoding of each input.

    `training` gives the job's data, if it has any. What an `earlier` bundle of the job has learnt is kept.
    """
    if (given := job.column_rules) is None:
        return job, {}
    training, kept = training and cache(training), _kept(job, earlier)
    if isinstance(given, Path) and not (given.suffix.lower() in _RULE_FILES or given.is_dir()):
        job, public = _from_public_table(job, given)
        return job, _encodings(job, _all_auto(job, public.records, kept), lambda: public, kept)
    if isinstance(given, Path):
        job, given = _from_rule_file(job, given / FILE_IN_FOLDER if given.is_dir() else given)
    if isinstance(given, str):
        records = _allowed(job, training, "auto")().records
        return job, _encodings(job, _all_auto(job, records, kept), training, kept)
    if both := [name for name in given if folded(name) in map(folded, job.label_names)]:
        raise _fault(job, f"{both[0]!r} is the label, which is not encoded; remove it, and list any `classes`")
    if learner := next((name for name, each in _chosen(job, given).items() if each.learns), None):
        training = _allowed(job, training, f"the rule for {learner!r:.60}")
    return job, _encodings(job, _chosen(job, given), training, kept)


def written_encodings(job: Job) -> dict[str, Encoding]:
    """Return the encodings of a job that writes its rules in full, or none if they need a file or data."""
    rules = job.column_rules
    return settle_columns(job)[1] if isinstance(rules, dict) and not any(each.learns for each in rules.values()) else {}


def encoded_feature(job: Job, name: str, encoding: Encoding) -> Feature:
    feature = Feature(shape=encoding.shape, dtype=encoding.dtype, encoding=encoding)
    if declared := (job.inputs or {}).get(name):
        if declared.is_sequence or declared.over(feature).replace(trial_ranges=None) != feature:
            made = f"{feature.dtype} {list(feature.shape)}"
            raise JobError(f"{job.origin}: inputs.{name}: the job's columns make this input, as {made}; remove it")
        return declared.over(feature)
    return feature


def time_column(job: Job, encodings: Mapping[str, Encoding]) -> TimeColumn | None:
    """Return the column that a holdout by time goes by. If it has a rule, its dates are in that rule's format."""
    if not (column := job.evaluation.time_column):
        return None
    rules = (rule for each in encodings.values() for rule in each.rules if folded(rule.column) == folded(column))
    return TimeColumn(column=column, format=next((rule.format for rule in rules if isinstance(rule, DateRule)), "ymd"))


def is_private(job: Job) -> bool:
    with naming(job.train_origin):
        return bool(job.guarantee or filter_guarantee(without_plugins(job.train)))


def _fault(job: Job, problem: str) -> JobError:
    return JobError(f"{job.origin}: {'data.' if job.data else ''}columns: {problem}")


def _allowed(job: Job, training: Callable[[], TrainingRows] | None, learner: str) -> Callable[[], TrainingRows]:
    """Return the job's own data to learn from, or raise if it has none, or none that the host may use."""
    fix = "name the result of `edge-sdk analyze` or a public table, as in `columns: public.csv`, or give full rules"
    if training is None:
        raise _fault(job, f"{learner} needs data to learn from, and the job has none; {fix}")
    if is_private(job):
        raise _fault(job, f"{learner} would publish statistics of the devices' data, and the job is private; {fix}")
    return training


def _kept(job: Job, earlier: Manifest | None) -> _Kept:
    """Return an earlier bundle's rules. A private job takes none from one that was free to learn from its devices."""
    if not earlier or (not (earlier.privacy or "Filter.DP" in earlier.component_types) and is_private(job)):
        return {}
    return {(name, rule.column): rule for name, each in earlier.encodings.items() for rule in each.rules}


def plain_columns(job: Job) -> list[str]:
    """Return the columns that the model takes as they are: the labels, and those that `inputs` lists."""
    return [
        *job.label_names,
        *(column for name, each in (job.inputs or {}).items() for column in each.columns or [name]),
    ]


def _all_auto(job: Job, records: Records, kept: _Kept) -> dict[str, ColumnSettings]:
    others = [*plain_columns(job), *filter(None, [job.data.client if job.data else None])]
    names = records.columns_besides(others) if isinstance(records, Columns) else records.names()
    # An earlier model's weights expect its own order, which a later file need not have.
    order = {column: place for place, (_, column) in enumerate(kept)}
    found = sorted((*names, *records.late_names), key=lambda name: order.get(name, len(order)))
    return dict.fromkeys(
        job.stored_features or (name for name in found if name not in others), ColumnSettings(type=AUTO)
    )


def _chosen(job: Job, rules: Mapping[str, ColumnSettings]) -> Mapping[str, ColumnSettings]:
    """Return the rules of the columns that `data.features` lists, if it lists any."""
    by_folded = {folded(name): name for name in rules}
    if strays := [name for name in job.stored_features if folded(name) not in by_folded]:
        raise _fault(job, f"has no rule for {strays[0]!r}, which data.features lists; {suggest(strays[0], rules)}")
    return {name: rules[name if name in rules else by_folded[folded(name)]] for name in job.stored_features} or rules


def _from_rule_file(job: Job, path: Path) -> tuple[Job, dict[str, ColumnSettings]]:
    """Read a file of rules, which may hold statistics beside them, and rules for columns that are no features."""
    keys = with_text_as_typed(read_document(path), ())
    try:
        file = _RuleFile.model_validate({key: keys[key] for key in _RuleFile.model_fields if key in keys})
    except ValidationError as error:
        raise JobError(f"{path}: {explain(error)}") from None
    classes = {name: tuple(sorted(rule.values)) for name, rule in file.columns.items() if rule.values} | file.classes
    others = set(map(folded, plain_columns(job))) - set(map(folded, job.inputs or ()))
    return _with_classes(job, classes), {
        name: rule for name, rule in file.columns.items() if folded(name) not in others
    }


def _from_public_table(job: Job, path: Path) -> tuple[Job, TrainingRows]:
    data = job.data
    if data and isinstance(data.path, Path) and path.exists() and data.path.exists() and path.samefile(data.path):
        raise _fault(job, f"{path} is the devices' own data; write `auto` or, for privacy, use `edge-sdk analyze`")
    source = Selection(None, job.label_names, job.stored_features).open(path, str(path))
    if not isinstance(source, RowSource):
        raise _fault(job, f"{path} holds clients; name a table, or a file of rules")
    records, classes = source.records, {}
    for name in () if job.classes else job.label_names:
        if folded(name) in map(folded, records.names()):
            classes[name] = infer_classes(records.label(name, None), None) or ()
    return _with_classes(job, classes), TrainingRows(records, slice(None))


def _with_classes(job: Job, listed: Mapping[str, tuple[str, ...]]) -> Job:
    """Give each label that has no classes those that are `listed` for its column."""
    by_folded = {folded(name): classes for name, classes in listed.items()}
    classes = {name: label.classes or by_folded.get(folded(name)) for name, label in job.labels.items()}
    return job.replace(classes={name: each for name, each in classes.items() if each} or None)


def _encodings(
    job: Job,
    rules: Mapping[str, ColumnSettings],
    training: Callable[[], TrainingRows] | None,
    kept: _Kept,
) -> dict[str, Encoding]:
    inputs: dict[str, list[Rule]] = defaultdict(list)
    for name, written in rules.items():
        fed = written.input_of(name)
        rule = _as_before(name, written, kept.get((fed, name))) if written.learns else written.as_rule(name)
        if rule := rule or (training and _learnt(job, name, written, training())):
            inputs[fed].append(rule)
    if not inputs:
        raise _fault(job, "leaves no column for the model to read; give one a rule")
    if not kept and any(each.type == AUTO for each in rules.values()):
        types = Counter(rule.type for each in inputs.values() for rule in each)
        logger.info(
            f"Proposed rules for {figures.count(types.total(), 'column')}: "
            + ", ".join(f"{count} {kind}" for kind, count in types.items())
        )
    return {name: _encoding(job, name, each, rules) for name, each in inputs.items()}


def _as_before(name: str, written: ColumnSettings, before: Rule | None) -> Rule | None:
    """Return the rule with what an earlier bundle learnt for it, if that was a rule of the same type."""
    if written.type == "number" and isinstance(before, NumberRule):
        return written.as_rule(name).replace(mean=before.mean, std=before.std)
    return before if written.type == AUTO or (written.type == "category" and isinstance(before, CategoryRule)) else None


def _learnt(job: Job, name: str, written: ColumnSettings, training: TrainingRows) -> Rule | None:
    column = Column(training.records, name, training.rows)
    if written.type == AUTO:
        rule = column.proposed()
        # A number that only grows with time would be new in every example that is held back.
        is_time = folded(name) == folded(job.evaluation.time_column or "")
        return None if is_time and not isinstance(rule, DateRule) else rule
    rule = written.as_rule(name)
    return column.standardised(rule) if isinstance(rule, NumberRule) else column.with_values()


def _encoding(job: Job, name: str, rules: list[Rule], written: Mapping[str, ColumnSettings]) -> Encoding:
    kinds = {written[rule.column].is_index: rule.column for rule in rules}
    if len(kinds) > 1:
        raise _fault(
            job,
            f"{kinds[True]!r} is an index and {kinds[False]!r} is not, yet both feed {name!r}; change an `input`",
        )
    try:
        return Encoding(dtype="int64" if True in kinds else "float32", rules=tuple(rules))
    except ValidationError as error:
        raise _fault(job, f"the input {name!r}: {explain(error)}") from None
