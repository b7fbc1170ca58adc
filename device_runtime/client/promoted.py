"""The model that a population's operator has promoted: fetching it, verifying it, and keeping it for use offline.

The record names a model only once all of its files are on disk and have been verified together, so a bad model or a
broken download never takes the place of a good one.
"""

import hashlib
import logging
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import BinaryIO, NoReturn, cast

from device_runtime.bundle.inference_graph import MAX_MODEL_BYTES, InferenceGraph
from device_runtime.client.cache import MAX_WRONG_DOWNLOADS, BlobCache, Download, holds
from device_runtime.client.folder import BLOBS
from device_runtime.client.host import HostClient, HostRefusal
from device_runtime.client.member import KeptModel, Member, MemberFolder
from device_runtime.client.transport import HostUnavailable
from device_runtime.encoder import Encoder
from device_runtime.errors import BundleError, EdgeError, TemporaryError
from device_runtime.files import replacing
from device_runtime.protocol.messages import Blob
from device_runtime.protocol.population import PromotedModel

_LOCK = "model.lock"

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class InferenceModel:
    """The model that is promoted to a device, verified and ready for the stock ONNX Runtime."""

    path: Path
    """The ONNX file, with its preprocessing. It stays until `promoted_model` is called after another is promoted."""
    job: str
    name: str
    version: int
    is_current: bool
    """Whether the host has just confirmed it. If not, this is the one that the device had kept."""

    @cached_property
    def encoder(self) -> Encoder:
        """What makes the model's inputs of raw records, if its job has `data.columns`."""
        return Encoder.load(self.path)


class ModelKeeper:
    """Keeps one member's promoted model. Keepers in other threads and processes may share its folder."""

    def __init__(self, folder: MemberFolder) -> None:
        self._folder = folder
        self._cache = BlobCache(folder.model_files, sibling=folder.state / BLOBS)

    @property
    def bytes_down(self) -> int:
        return self._cache.bytes_down

    def keep(self, listed: PromotedModel | None, host: HostClient, *, waits: bool = True) -> None:
        """Fetch and verify the listed model, or let go of the kept one if none is listed. A bad one raises BundleError.

        While another keeper is at work, one that does not wait gets `filelock.Timeout`.
        """
        with self._folder.locked(_LOCK, waits=waits):
            record = self._folder.record()
            kept, before = None, record.model
            if listed:
                self._cache.keep_only(_parts_of(listed) | self._in_use(before))  # Refused models must not pile up.
                digest = _Digest()
                try:
                    name = self._assemble(listed, partial(host.download, record.credential), cast(BinaryIO, digest))
                except HostRefusal as refusal:
                    if refusal.code != "unknown_blob":
                        raise
                    raise HostUnavailable("another model was promoted meanwhile") from None
                kept = KeptModel(listed=listed, name=name, onnx=digest.blob())
            if kept != before:
                self._folder.amend(model=kept)
                self._cache.keep_only(self._in_use(kept))

    def newest(self, member: Member, host: HostClient) -> InferenceModel | None:
        """Return the model that the host lists or, if that cannot be had, the one that is kept."""
        try:
            self._refresh(member, host)
        except HostRefusal:
            raise
        except (HostUnavailable, EdgeError) as error:
            base, is_away = self._folder.link.base, isinstance(error, HostUnavailable)
            reason = f"cannot get the model from {base} ({error})" if is_away else str(error)
            if kept := self.kept():
                _log.warning("using the model that this device has kept: %s", reason)
                return kept
            if is_away:
                raise TemporaryError(f"{reason}, and this device has kept none; try again later") from None
            raise
        return self.kept(is_current=True)

    def kept(self, *, is_current: bool = False) -> InferenceModel | None:
        """Return the model that is kept, with no host. Its ONNX file is made from its parts when it is first wanted."""
        if not ((record := self._folder.read()) and record.model):
            return None
        if not holds(self._onnx_path(kept := record.model), kept.onnx):
            with self._folder.locked(_LOCK):
                if not (latest := self._folder.record().model):
                    return None
                with replacing(self._onnx_path(kept := latest)) as file:
                    self._assemble(kept.listed, self._offline, file)
                self._cache.keep_only({*_parts_of(kept.listed), kept.onnx.sha256})
        return InferenceModel(self._onnx_path(kept), kept.listed.job, kept.name, kept.listed.version, is_current)

    def _refresh(self, member: Member, host: HostClient) -> None:
        """Ask a few times over, since a download may be damaged or overtaken by the next promotion."""
        for tries_left in reversed(range(MAX_WRONG_DOWNLOADS)):
            record, listing = member.check_in(host)
            if (kept := record.model) and kept.listed == listing.model and holds(self._onnx_path(kept), kept.onnx):
                return
            try:
                self.keep(listing.model, host)
                return
            except HostUnavailable:
                if not tries_left:
                    raise

    def _assemble(self, listed: PromotedModel, download: Download, file: BinaryIO) -> str:
        """Write the ONNX model, and return its signed name. No weights are fetched for a graph that is refused."""
        fetch = partial(self._cache.fetch, download=download, limit=MAX_MODEL_BYTES)
        try:
            signers = self._folder.signers(self._folder.record())
            graph = InferenceGraph(fetch(listed.graph, what="its graph").read_bytes(), signers)
            graph.write(
                file, fetch(listed.weights, what="its weights"), fetch(listed.frozen, what="its frozen tensors")
            )
        except BundleError as error:
            raise BundleError(f"the promoted model, version {listed.version}, is refused: {error}") from error
        return graph.name

    def _offline(self, blob: Blob, start: int) -> NoReturn:
        path = self._folder.model_files / blob.sha256
        raise EdgeError(f"{path} is missing or damaged, and with it the model; ask for it again while the host is up")

    def _onnx_path(self, kept: KeptModel) -> Path:
        return self._folder.model_files / f"{kept.onnx.sha256}.onnx"

    def _in_use(self, kept: KeptModel | None) -> set[str]:
        """Return the hashes of a model's parts, and of the ONNX file that an app was last given."""
        given = {path.stem for path in self._folder.model_files.glob("*.onnx")}
        return given | _parts_of(kept.listed) if kept else set()


def _parts_of(listed: PromotedModel) -> set[str]:
    return {listed.graph.sha256, listed.weights.sha256, listed.frozen.sha256}


class _Digest:
    """A file that only hashes what is written to it."""

    def __init__(self) -> None:
        self._hash, self._size = hashlib.sha256(), 0

    def write(self, content: memoryview) -> None:
        self._hash.update(content)
        self._size += content.nbytes

    def blob(self) -> Blob:
        return Blob(sha256=self._hash.hexdigest(), size=self._size)
