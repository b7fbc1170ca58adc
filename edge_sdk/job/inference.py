"""Inferring from a job's data what the job leaves unsaid: its inputs, their columns, and the kind of each label."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from device_runtime.columns import Encoding
from device_runtime.data.arrays import Arrays
from device_runtime.data.delimited import folded
from device_runtime.data.examples import Sources, StoredExamples, numbered, shaped
from device_runtime.data.records import Field, Records, default_dtype
from device_runtime.data.table import Columns
from device_runtime.errors import suggest
from device_runtime.specs import DType, Feature
from device_runtime.tensors import Array
from edge_sdk.data.labels import are_whole
from edge_sdk.data.source import ClientRecords
from edge_sdk.job.sequences import sequence_keys
from edge_sdk.job.settings import DataSettings, Job, JobError
from exporters.models.observed import ObservedLabel

_COMPARED_ROWS = 10_000


def require_label_column(job: Job, data: DataSettings, records: Records) -> None:
    # A column named y is as likely to be an axis as a label.
    if isinstance(records, Columns) and job.labels and "label" not in data.model_fields_set:
        raise JobError(f"{job.origin}: data.label: is required, since {records.origin} is a table; name its column")


def feature_sources(job: Job, data: DataSettings, records: Records, encodings: Mapping[str, Encoding]) -> Sources:
    """Return what makes each input: its encoding, its columns if `records` is a table, or else None."""
    declared = [name for name in job.inputs or () if name not in (*job.labels, *job.made_features)]
    own_columns = {name: (job.inputs or {})[name].columns for name in declared if name not in encodings}
    if encodings or (len(declared) > 1 and (isinstance(records, Columns) or any(own_columns.values()))):
        if isinstance(records, Columns):  # An input that lists no columns is the column of its own name.
            own_columns = {name: columns or (name,) for name, columns in own_columns.items()}
        read = {folded(column) for name, columns in own_columns.items() for column in columns or [name]}
        if not encodings and job.stored_features and read != set(map(folded, job.stored_features)):
            raise JobError(f"{job.origin}: data.features: differs from the columns of the `inputs`; remove it")
        return {**encodings, **own_columns}
    table_input = declared[0] if declared else "x"
    not_features = [*job.label_names, *filter(None, [data.client, job.evaluation.time_column])]
    if isinstance(records, Columns):
        return {table_input: _named_columns(job, data, table_input) or records.columns_besides(not_features)}
    default: Sequence[str] = ["x"]
    if isinstance(records, ClientRecords):
        for name in job.label_names:  # Look it up now, or a misspelt label would pass for a feature.
            records.label(name, None)
        others = job.stored_features or records.features_besides(not_features)
        if _form_a_table(job, declared, others, records):
            return {table_input: _named_columns(job, data, table_input) or others}
        if "x" not in others and not declared and not job.stored_features:
            default = _sole_feature(job, others, records)
    elif isinstance(records, Arrays) and not (job.stored_features or declared or "x" in records.names()):
        fix = suggest("x", [name for name in records.names() if name not in not_features])
        raise JobError(f"{records.origin} has no array 'x', and data.features names no other input; {fix}")
    names = job.stored_features or declared or default
    for name in declared:
        if name not in names:
            raise JobError(f"{job.origin}: inputs: {name!r} is not among data.features; {suggest(name, names)}")
    return dict.fromkeys(names)


def _named_columns(job: Job, data: DataSettings, name: str) -> tuple[str, ...] | None:
    """Return the columns that the job lists for an input. Devices go by `inputs`, so `data.features` must agree."""
    declared = job.inputs[name].columns if job.inputs and name in job.inputs else None
    if declared and data.features and list(map(folded, declared)) != list(map(folded, data.features)):
        raise JobError(f"{job.origin}: inputs.{name}.columns: differs from data.features; remove one of the two")
    return job.stored_features or declared


def _form_a_table(job: Job, declared: list[str], names: Sequence[str], records: ClientRecords) -> bool:
    """Return whether a client's features are the columns of one input, as those of a converted table are.

    They are if each holds single values, unless `inputs` takes them one by one.
    """
    if not names or len(declared) > 1 or not records.are_columns(names):
        return False
    return not (job.inputs and declared and declared[0] in names and math.prod(job.inputs[declared[0]].shape) == 1)


def _sole_feature(job: Job, names: Sequence[str], records: Records) -> Sequence[str]:
    if len(names) == 1:
        return names
    found = f"{', '.join(map(repr, names)):.300}" if names else "nothing"
    besides = f" besides the label{'s' if len(job.label_names) > 1 else ''}" if job.labels else ""
    raise JobError(
        f"{job.origin}: data.features: is required, since {records.origin} has {found}{besides}; "
        "list those that the model reads"
    )


def infer_feature(job: Job, field: Field) -> Feature:
    dtype = default_dtype(field.values)
    if job.objective not in (None, "model") and not field.columns and field.values.dtype.kind in "biu":
        dtype = "bool" if field.values.dtype == bool else "int64"  # The user's function converts what it wants to.
    feature = Feature(shape=field.shape, dtype=dtype, columns=field.columns)
    if job.inputs and field.name in job.inputs:
        feature = job.inputs[field.name].over(feature)
    feature = feature.replace(**sequence_keys(job, field.name, field, feature.dtype))
    shaped(field, feature)
    if feature.columns and len(feature.columns) != (size := math.prod(feature.shape)):
        raise JobError(
            f"{job.origin}: inputs.{field.name}.columns: lists {len(feature.columns)}, but each example in "
            f"{field.origin} has {size:,} values; name a column for each"
        )
    return feature


def infer_label(job: Job, examples: StoredExamples, name: str, classes: Sequence[str] | None) -> ObservedLabel:
    """Describe one label, as the numbers that its `classes` make of it. An entry of `inputs` has the last word."""
    labels = numbered(examples.labels[name], classes)
    values, is_whole = labels.values, are_whole(labels)
    has_own_dtype = labels.row_numbers is None  # A CSV's numbers are all read as floats, however they are written.
    dtype: DType = "bool" if values.dtype == bool else "int64"
    if values.dtype.kind == "f" and (has_own_dtype or not is_whole):
        dtype = "float32"
    label = ObservedLabel(name, labels.shape, is_whole, dtype, is_text=examples.labels[name].is_text)
    tokens = filter(None, (_tokens(field, labels) for field in examples.features.values()))
    return _as_declared(job, label._replace(extremes=_extremes(values), tokens=next(tokens, None)), labels)


def declared_feature(job: Job, name: str) -> Feature:
    """Describe an input of a job that has no data."""
    feature = (job.inputs or {})[name].over(Feature(shape=()))
    return feature.replace(**sequence_keys(job, name, None, feature.dtype))


def declared_label(job: Job, name: str) -> ObservedLabel | None:
    """Describe a label of a job that has no data, or return None if the job leaves it all to the loss."""
    columns, classes = job.labels[name]
    if job.objective:
        dtype: DType = "int64" if classes else "float32"
        return _as_declared(job, ObservedLabel(name, (), is_integer=bool(classes), dtype=dtype))
    if not columns and name not in (job.inputs or {}):
        return None
    shape = (len(columns),) if columns else ()
    return _as_declared(job, ObservedLabel(name, shape, is_integer=True, dtype="float32"))  # The loss may take either.


def _as_declared(job: Job, label: ObservedLabel, field: Field | None = None) -> ObservedLabel:
    """Return the label with the dtype and shape that an entry of the job's `inputs` declares for it, if one does."""
    declared = job.inputs[label.name].model_dump(exclude_unset=True) if job.inputs and label.name in job.inputs else {}
    if (ranges := declared.get("trial_ranges")) and label.name not in (job.stored_features or ()):
        if len(ranges) > 1:
            raise JobError(f"{job.origin}: inputs.{label.name}.trial_ranges: a label has one range; remove the others")
        label = label._replace(trial_range=ranges[0])
    if dtype := declared.get("dtype"):
        label = label._replace(dtype=dtype, is_integer=dtype != "float32", is_declared=True)
    label = label._replace(shape=declared.get("shape", label.shape), declares_pad="padding_value" in declared)
    return label._replace(**sequence_keys(job, label.name, field, label.dtype))


def _extremes(values: Array) -> tuple[float, ...]:
    """Return the two lowest and the two highest values, in order and without repeats."""
    low, high = values.min(), values.max()
    inner = values.min(where=values > low, initial=high), values.max(where=values < high, initial=low)
    return tuple(sorted({float(each) for each in (low, *inner, high)}))


def _tokens(field: Field, label: Field) -> Literal["same", "next"] | None:
    """Return whether the labels repeat the feature's tokens or give each one's successor, or None if neither.

    Only the places where a token differs from the next can tell. Negative labels are padding.
    """
    feature, labels = field.values, label.values
    if label.lengths is not None and field.lengths is not None and np.array_equal(field.lengths, label.lengths):
        is_last = np.isin(np.arange(len(labels)), label.lengths.cumsum() - 1)  # The next token is another example's.
        feature, labels = feature[None], np.where(is_last, -1, labels.T.astype(np.float64)).T[None]
    elif label.lengths is not None or field.lengths is not None:
        return None
    if labels.ndim != 2 or feature.shape != labels.shape:
        return None
    own, following, given = feature[:_COMPARED_ROWS, :-1], feature[:_COMPARED_ROWS, 1:], labels[:_COMPARED_ROWS, :-1]
    tells = (own != following) & (given >= 0)
    same, ahead = (np.count_nonzero(tells & (given == each)) for each in (own, following))
    if max(same, ahead) <= tells.sum() / 2 or min(same, ahead) > tells.sum() / 20:
        return None
    return "same" if same > ahead else "next"
