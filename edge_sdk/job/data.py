"""Loading a job's `data` section: open it, infer what the job leaves unsaid, and divide it among devices."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from device_runtime.bundle.eligibility import Eligibility
from device_runtime.bundle.manifest import Manifest
from device_runtime.columns import Encoding
from device_runtime.data import ArrayDataset
from device_runtime.data.arrays import Arrays
from device_runtime.data.device_data import fit_records
from device_runtime.data.examples import (
    Labels,
    StoredExamples,
    StoredLabel,
    columns_of,
    numbered,
    select_examples,
    shaped,
)
from device_runtime.data.records import Field
from device_runtime.data.table import Columns
from device_runtime.interfaces import Context, Dataset, concatenated, rows_in, take
from device_runtime.randomness import SeededRandomness
from device_runtime.specs import Feature
from device_runtime.tensors import Array
from edge_sdk.data.batching import ClientDataset
from edge_sdk.data.examples import count_rows, join
from edge_sdk.data.formats import splits_of
from edge_sdk.data.labels import infer_classes
from edge_sdk.data.partition import RowOwners, TooFewRows, assign_by_partition
from edge_sdk.data.population import DealtRows, FittedData, PooledRows, SampledRows, StoredClients
from edge_sdk.data.scan import ExampleReader, pool_clients
from edge_sdk.data.source import ClientRecords, ClientSource, RowSource, Selection
from edge_sdk.job.columns import TrainingRows, encoded_feature, is_private, plain_columns, settle_columns, time_column
from edge_sdk.job.inference import feature_sources, infer_feature, infer_label, require_label_column
from edge_sdk.job.sequences import settle_sequences
from edge_sdk.job.settings import DataSettings, Job, JobError
from exporters.models.observed import ObservedLabel
from host.settings import EvaluationSettings

logger = logging.getLogger(__name__)
Classes = tuple[str, ...] | None
_SAMPLED_DEVICES, _SAMPLED_ROWS = 16, 768


class LabelForm(NamedTuple):
    """The part of a label that is in the data's digest. Stored runs rely on its `repr`, so that can never change."""

    name: str
    shape: tuple[int, ...]
    is_integer: bool


@dataclass(frozen=True)
class JobData:
    """A job's data, read and divided. The packager takes its description, and it is then fitted to the bundle."""

    features: dict[str, Feature]
    labels: dict[str, StoredLabel]
    """Each label's columns, and the classes that the job lists or the data shows."""
    observed: dict[str, ObservedLabel]
    """What each label's values are like."""
    devices: DealtRows | SampledRows | StoredClients
    test: PooledRows | StoredClients | None = None

    @property
    def ids(self) -> Sequence[str]:
        """The ids of the devices that train."""
        return self.devices.ids

    @property
    def encodings(self) -> dict[str, Encoding]:
        return _encodings_of(self.features)

    def eligible(self, eligibility: Eligibility | None) -> Array:
        """Return the indices of the devices that have examples enough for the job."""
        return np.flatnonzero(self.devices.sizes >= ((eligibility and eligibility.min_examples) or 0))

    def fit(self, manifest: Manifest) -> FittedData:
        """Check every value against the bundle's programs, and convert it for them."""
        fitted = self.devices.fit(manifest)
        return fitted._replace(test=self.test.pooled(manifest)) if self.test else fitted

    def sample(self, manifest: Manifest) -> Dataset:
        """Return a few batches' worth of examples, from devices that are spread over the population."""
        population, wanted = self.devices.fit(manifest).population, min(3 * manifest.train.max_batch, _SAMPLED_ROWS)
        places = np.unique(np.linspace(0, len(population) - 1, _SAMPLED_DEVICES, dtype=int))
        pooled = concatenated([take(population.examples(int(place)), slice(wanted)) for place in places])
        return ArrayDataset(take(pooled, np.random.default_rng(0).permutation(rows_in(pooled))[:wanted]))

    @cached_property
    def digest(self) -> str:
        """A hash of the values and their division. It does not depend on the files' paths or encodings."""
        forms = [(name, feature.shape, feature.dtype) for name, feature in self.features.items()]
        labels = (
            part
            for name, each in self.observed.items()
            for part in (self.labels[name].classes, LabelForm(name, each.shape, each.is_integer))
        )
        digest = hashlib.sha256(repr((forms, *labels, self.devices.digest_key())).encode())
        for part in filter(None, (self.devices, self.test)):
            for array in part.digest_arrays(self.labels):
                digest.update(repr((array.dtype.str, array.shape)).encode())
                digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()


def _encodings_of(features: Mapping[str, Feature]) -> dict[str, Encoding]:
    return {name: feature.encoding for name, feature in features.items() if feature.encoding}


def load_data(job: Job, earlier: Manifest | None = None) -> JobData:
    """Load the job's data. What an `earlier` bundle of the job has learnt of its columns is not learnt again."""
    if (data := job.data) is None:
        raise JobError(f"{job.origin} has no data; add a `data` section with path, and client or partition")
    source = _open(job, data, "path", data.split)
    test = _open_test(job, data)  # It is opened now, so that a slip in its name is not found only after a long pass.
    _require_default_label(job, data, source)
    if is_implied := _implies_label(job, data, [source, *filter(None, [test])]):
        job = job.replace(data=(data := data.replace(label=("y",))))
    if isinstance(source, RowSource):
        _require_devices(job, data)
        require_label_column(job, data, source.records)
    job, encodings = settle_columns(job, partial(_training_rows, job, data, source), earlier)
    if isinstance(source, RowSource):
        loaded = _from_rows(job, data, source, encodings)
    else:
        loaded = _from_clients(job, data, source, encodings)
    loaded = replace(loaded, test=_read_test(job, test, loaded.features, loaded.labels)) if test else loaded
    parts = [part.examples for part in (loaded.devices, loaded.test) if part]
    features, observed = settle_sequences(job, loaded.features, loaded.observed, parts)
    observed = {name: each._replace(is_implied=is_implied) for name, each in observed.items()}
    return replace(loaded, features=features, observed=observed)


def load_encoded(job: Job, encodings: Mapping[str, Encoding]) -> JobData:
    """Load what these encodings make of the job's data, on the devices that would train, whatever its model reads."""
    assert job.data
    is_by_label = job.data.partition and job.data.partition.is_by_label
    data = job.data.replace(features=None, columns=None) if is_by_label else _unlabelled(job.data)
    keys: dict[str, object] = {
        "privacy": None,
        "train": {"components": []},
        "inputs": None,
        "evaluation": EvaluationSettings(),
    }
    job = job.replace(data=data, **keys, **({} if is_by_label else {"objective": "model", "classes": None}))
    if isinstance(source := _open(job, data, "path", data.split, is_encoded=True), RowSource):
        _require_devices(job, data)
        return _from_rows(job, data, source, encodings)
    return replace(_from_clients(job, data, source, encodings), test=None)


def _unlabelled(data: DataSettings) -> DataSettings:
    return DataSettings(**{key: getattr(data, key) for key in data.model_fields_set - {"label", "features", "columns"}})


def column_names(job: Job) -> list[str]:
    """Return the columns that the job's model reads and predicts, or else all of its data's but the client."""
    data = job.data
    assert data
    labels = data.label if "label" in data.model_fields_set else ()
    if listed := job.stored_features or (isinstance(data.columns, dict) and data.columns):
        return [*listed, *labels]
    records = (
        Selection(data.client, labels, (), data.split, raw_besides=())
        .open(data.path, str(data.path) if isinstance(data.path, Path) else "data.path")
        .records
    )
    others = [data.client] if data.client else []
    return list(
        records.columns_besides(others)
        if isinstance(records, Columns)
        else (name for name in records.names() if name not in others)
    )


def _require_default_label(job: Job, data: DataSettings, source: RowSource | ClientSource) -> None:
    records = source.records if isinstance(source, RowSource) else None
    is_default = job.labels and not job.label and "label" not in data.model_fields_set
    if is_default and isinstance(records, Arrays) and "y" not in records.names():
        raise JobError(
            f"{records.origin} has no array 'y'; set data.label to one of {', '.join(records.names()):.300}. "
            "A job with no label needs an `objective`, such as `model` for the model's own loss"
        )


def _implies_label(job: Job, data: DataSettings, sources: Sequence[RowSource | ClientSource]) -> bool:
    """Whether an objective's job names no label, and its arrays have a `y` that is nothing else."""
    if job.labels or "y" in (data.client, *(data.features or ()), *(job.inputs or ())):
        return False
    records = [each.records if isinstance(each, RowSource) else None for each in sources]
    return all(isinstance(each, Arrays) and "y" in each.names() for each in records)


def load_test(job: Job, data: DataSettings, manifest: Manifest) -> Dataset | None:
    """Load the test data alone, for a bundle that was packaged earlier."""
    if (source := _open_test(job, data)) is None:
        return None
    if len(job.labels) == len(manifest.labels) == 1:  # The host's file may call a lone label what it likes.
        [(name, stored)] = job.labels.items()
        manifest = manifest.replace(labels={name: manifest.label.replace(name=name, columns=stored.columns)})
    if isinstance(source, RowSource):
        return fit_records(source.records, manifest.replace(holdout_time=None)).get_dataset("train", Context())
    return _read_test(job, source, manifest.stored_features, manifest.labels).pooled(manifest)


def _open(
    job: Job, data: DataSettings, key: str, split: str | None, *, is_encoded: bool = False
) -> RowSource | ClientSource:
    """Open what the section's `key` names, which is `path` or `test_path`. Data with `columns` always `is_encoded`."""
    if isinstance(given := getattr(data, key), Path):
        origin = str(given) if split is None else f"{given}, split {split!r}"
    elif split is None:
        origin = f"data.{key}"
    else:
        raise JobError(f"{job.origin}: data.{key} is not a file, so it has no split {split!r}; leave the split out")
    time = [job.evaluation.time_column] if job.stored_features and job.evaluation.time_column and key == "path" else []
    features, plain = (*job.stored_features, *time), plain_columns(job) if is_encoded or data.columns else None
    return Selection(data.client, job.label_names, features, split, raw_besides=plain).open(given, origin)


def _open_test(job: Job, data: DataSettings) -> RowSource | ClientSource | None:
    if data.test_path is None:
        return None if data.test_split is None else _open(job, data, "path", data.test_split)
    split = data.test_split
    if split is None and isinstance(data.test_path, Path) and len(known := splits_of(data.test_path)) > 1:
        if "test" not in known:  # The reader would choose `train`.
            raise JobError(
                f"{job.origin}: data.test_split: is required, since {data.test_path} has several splits; "
                f"name one of {', '.join(known):.300}"
            )
        split = "test"
    return _open(job, data, "test_path", split)


def _require_devices(job: Job, data: DataSettings) -> None:
    if data.client is None and data.partition is None:
        raise JobError(
            f"{job.origin}: data: does not say which device has each row; add client (the array or column that names "
            "it) or a partition, such as {type: iid, clients: 100}"
        )


def _training_rows(job: Job, data: DataSettings, source: RowSource | ClientSource) -> TrainingRows:
    """Return the data as one table, with the rows that train. The deal depends on no feature, so it can come first."""
    if isinstance(source, RowSource):
        records, assignment = source.records, source.assignment
    else:
        clients = list(source.chunks())
        records, assignment = ClientRecords(ClientDataset(join(clients)), source.origin), None
        if not data.partition:
            is_test = hold_out(len(clients), data.test_fraction, job.seed, job.origin)
            return TrainingRows(records, np.repeat(~is_test, [count_rows(rows) for rows in clients]))
    if not data.test_fraction:
        return TrainingRows(records, slice(None))
    examples = select_examples(records, {}, job.labels)
    examples = examples if job.labels else examples._replace(features={"": records.cells(records.names()[0])})
    dealt = _deal(job, data, examples, _labels(job, examples, source.class_names()), assignment)
    assert isinstance(dealt, DealtRows)
    return TrainingRows(records, np.sort(dealt.rows))


def _from_rows(job: Job, data: DataSettings, source: RowSource, encodings: Mapping[str, Encoding]) -> JobData:
    sources = feature_sources(job, data, source.records, encodings)
    # The client column is read first. If it were misspelt, it would pass for a feature and be blamed for holding text.
    assignment = source.assignment
    examples = select_examples(source.records, sources, job.labels, time_column(job, encodings))
    features, labels, observed = _describe(job, examples, source.class_names(), encodings)
    return JobData(features, labels, observed, _deal(job, data, examples, labels, assignment))


def _from_clients(job: Job, data: DataSettings, source: ClientSource, encodings: Mapping[str, Encoding]) -> JobData:
    if data.client:
        logger.warning("%s has clients of its own, so data.client is not used", source.origin)
    sources = feature_sources(job, data, source.records, encodings)
    reader = ExampleReader(source, sources, job.labels, time_column(job, encodings))
    if data.partition:
        examples = pool_clients(reader)
        features, labels, observed = _describe(job, examples, None, encodings)
        return JobData(features, labels, observed, _deal(job, data, examples, labels, None))
    clients = StoredClients.of(reader)
    features, labels, observed = _describe(job, clients.examples, None, encodings)
    is_test = hold_out(len(clients.ids), data.test_fraction, job.seed, job.origin)
    devices, test = (clients.only(~is_test), clients.only(is_test)) if is_test.any() else (clients, None)
    return JobData(features, labels, observed, devices, test)


def _describe(
    job: Job, examples: StoredExamples, listed: Classes, encodings: Mapping[str, Encoding]
) -> tuple[dict[str, Feature], dict[str, StoredLabel], dict[str, ObservedLabel]]:
    """Return the inputs and the labels. `listed` are the file's own classes, which can only be a lone label's."""
    if job.objective and (both := examples.features.keys() & examples.labels):
        raise JobError(
            f"{job.origin}: data.label: {min(both)!r} is also what the batch calls an input; "
            "name the input under `inputs`, as in inputs: {row: {}}, or list others in data.features"
        )
    features = {
        name: encoded_feature(job, name, encodings[name]) if name in encodings else infer_feature(job, field)
        for name, field in examples.features.items()
    }
    unlisted = [name for name, label in job.labels.items() if not label.classes and examples.labels[name].is_text]
    if encodings and unlisted and is_private(job):
        raise JobError(
            f"{job.origin}: classes: is required, since the job is private, and would otherwise publish the values of "
            f"{unlisted[0]!r} in the devices' data; list them"
        )
    labels = _labels(job, examples, listed)
    return features, labels, {name: infer_label(job, examples, name, each.classes) for name, each in labels.items()}


def _labels(job: Job, examples: StoredExamples, listed: Classes) -> dict[str, StoredLabel]:
    listed = listed if len(examples.labels) == 1 else None
    return {
        name: label._replace(classes=label.classes or infer_classes(examples.labels[name], listed))
        for name, label in job.labels.items()
    }


def _deal(
    job: Job, data: DataSettings, examples: StoredExamples, labels: Labels, assignment: RowOwners | None
) -> DealtRows | SampledRows:
    """Divide the rows by the job's partition, or else as `assignment` says."""
    if partition := data.partition:
        field = _label_to_deal_by(partition.by, examples, labels) if partition.is_by_label else examples.fields[0]
        try:
            if partition.type == "sampled":
                partition.check_rows(field)
                return SampledRows(examples, partition.clients, partition.per_client, job.seed)
            assignment = assign_by_partition(partition, field, job.seed)
        except TooFewRows as error:
            raise JobError(f"{job.origin}: data.partition: {error}") from error
    assert assignment
    return DealtRows.of(examples, assignment, hold_out(len(assignment.ids), data.test_fraction, job.seed, job.origin))


def _label_to_deal_by(by: str | None, examples: StoredExamples, labels: Labels) -> Field:
    """Return, as numbers, the only label, or else the label or the column of one that `by` names."""
    name = by if by and len(labels) > 1 else next(iter(labels))
    field, columns = numbered(examples.labels[name], labels[name].classes), labels[name].columns
    return replace(field, values=field.values[:, columns.index(by)], columns=(by,)) if by and columns else field


def hold_out(devices: int, fraction: float | None, seed: int, origin: str) -> Array:
    """Mark the devices that `test_fraction` keeps for testing: the nearest whole number of them, and at least one."""
    if not fraction:
        return np.zeros(devices, bool)
    count = max(1, round(devices * fraction))
    if count >= devices:
        raise JobError(
            f"{origin}: data.test_fraction: {fraction} of {devices} device{'s' if devices > 1 else ''} leaves none "
            "to train; lower it, or use test_path"
        )
    return SeededRandomness(seed).generator("test devices").permutation(devices) < count


def _read_test(
    job: Job, source: RowSource | ClientSource, features: dict[str, Feature], labels: Labels
) -> PooledRows | StoredClients:
    """Read the test data, and check it against the training data's inputs and classes."""
    columns = columns_of(features, source.records, labels)
    test: PooledRows | StoredClients
    if isinstance(source, RowSource):
        test = PooledRows(select_examples(source.records, columns, labels))
    else:
        test = StoredClients.of(ExampleReader(source, columns, labels))
    for name, field in test.examples.features.items():
        shaped(field, features[name])
    listed = source.class_names() if len(labels) == 1 and not job.classes else None
    for name, field in test.examples.labels.items():
        if (classes := labels[name].classes) and not field.is_text and listed not in (None, classes):
            raise field.fault("is numbered by other `classes` than the training data's; number both alike")
        numbered(field, classes)
    return test
