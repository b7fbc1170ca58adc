"""Readers of the files that people bring. `open_dataset` chooses one by what a file holds.

The readers that need protobuf, msgpack, msgspec or pyarrow are imported only when a file of theirs is opened.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

from device_runtime.data.records import Records
from device_runtime.errors import DataError
from edge_sdk.data.federated import FederatedData
from edge_sdk.data.formats.detection import Format, detect, open_rows
from edge_sdk.data.formats.folder import FolderFederatedData

__all__ = ["Format", "detect", "open_dataset", "open_rows", "splits_of"]


def open_dataset(
    path: Path,
    *,
    expected: Sequence[str] = (),
    only: Sequence[str] | None = None,
    split: str | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    raw_besides: Sequence[str] | None = None,
) -> Records | FederatedData:
    """Open a file or folder, as rows that are yet to be dealt to clients, or as clients that are read on demand.

    `expected` are names by which a table's header is found. `shapes` give one example's shape, which TFF does not
    store. `only` lists all the columns or arrays that will be used, if that is known, so that a folder need read no
    others. With `raw_besides`, a folder of tables gives every other column as text, to be encoded.
    """
    kind = detect(path)
    if kind is Format.TFF:
        from edge_sdk.data.formats.tff import TFFFederatedData

        return TFFFederatedData(path, split, shapes)
    if kind is Format.LEAF:
        from edge_sdk.data.formats.leaf import LeafFederatedData

        return LeafFederatedData(path, split)
    if split is not None:
        raise DataError(f"{path} ({kind}) has no splits, so none is named {split!r}; leave the split out")
    if kind is Format.FEDJAX:
        from edge_sdk.data.formats.fedjax import SQLiteFederatedData

        return SQLiteFederatedData.new(path)
    if kind is Format.FOLDER:
        return FolderFederatedData(path, expected, only, raw_besides)
    return open_rows(path, expected)


def splits_of(path: Path) -> tuple[str, ...]:
    """Return the names of a dataset's splits. Most formats have none."""
    kind = detect(path)
    if kind is Format.TFF:
        from edge_sdk.data.formats import tff

        return tff.splits(path)
    if kind is Format.LEAF:
        from edge_sdk.data.formats import leaf

        return leaf.splits(path)
    return ()
