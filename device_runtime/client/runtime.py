"""What a device needs in hand to answer tasks: the job's loaded bundle, and its latest weights.

A download is used only once it has matched its hash, and a program only once it has passed the bundle's self-test.
"""

import math
import platform
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from device_runtime import tensors
from device_runtime.bundle.archive import MAX_MANIFEST_BYTES, MAX_UNPACKED_BYTES, WEIGHTS, Bundle
from device_runtime.bundle.manifest import Manifest
from device_runtime.bundle.signers import Signers
from device_runtime.client.cache import BlobCache, Download
from device_runtime.client.room import Allowance, require_room
from device_runtime.components import registry
from device_runtime.compression import Codec
from device_runtime.engines.compiled import CompiledModel
from device_runtime.engines.self_test import run_self_test
from device_runtime.errors import BundleError, ConfigError
from device_runtime.files import write_atomically
from device_runtime.interfaces import DataSource, Filter
from device_runtime.mapping import read_verified
from device_runtime.pipeline.gate import Disclosure
from device_runtime.pipeline.readiness import Idle
from device_runtime.pipeline.runner import Pipeline
from device_runtime.privacy.guarantee import Guarantee
from device_runtime.privacy.policy import ANY_TERMS, PrivacyPolicy
from device_runtime.protocol.abilities import enrolment_of
from device_runtime.protocol.messages import Blob, BundleParts, Enrolment, EnrolmentResponse
from device_runtime.tensors import Tensors

_ROOM_FOR_METADATA = 1 << 20

GetPatch = Callable[[Blob, str], bytes | None]
"""A function that asks the host for the patch to a version from the weights with a given hash."""


@dataclass(frozen=True)
class DeviceOptions:
    """The engine, component types, filters and limits that an app brings to a job."""

    engine: str = "onnx"
    components: Mapping[str, type] = field(default_factory=dict)
    in_filters: Sequence[Filter] = ()
    out_filters: Sequence[Filter] = ()
    threads: int | None = 1
    """None leaves the number to the job."""
    allowance: Allowance = field(default_factory=Allowance)


@dataclass
class _LoadedBundle:
    parts: BundleParts
    model: CompiledModel
    pipeline: Pipeline
    policy: PrivacyPolicy
    has_passed_self_test: bool = False


class JobRuntime:
    """A job's bundle, checked and loaded, and its latest weights.

    Any number of devices on any number of threads may share one, and then each thing is fetched and loaded once.
    """

    def __init__(
        self,
        cache: BlobCache,
        signers: Signers,
        options: DeviceOptions,
        *,
        floors: Sequence[PrivacyPolicy] = (),
        versions_kept: int = 1,
    ) -> None:
        self.floors = floors
        """The least privacy that the job's population accepts, whatever the owner's policy."""
        self._cache, self._signers, self._options, self._versions_kept = cache, signers, options, versions_kept
        self._types = tuple(registry(options.components))
        self._loaded: _LoadedBundle | None = None
        self._versions: dict[str, Tensors] = {}
        self._fetching, self._training = threading.Lock(), threading.Lock()

    @property
    def privacy(self) -> Guarantee | None:
        return self._loaded.pipeline.privacy if self._loaded else None

    @property
    def disclosure(self) -> Disclosure:
        assert self._loaded
        return self._loaded.pipeline.disclosure

    @property
    def model(self) -> CompiledModel:
        assert self._loaded
        return self._loaded.model

    @property
    def parts(self) -> BundleParts:
        assert self._loaded
        return self._loaded.parts

    @property
    def needed(self) -> set[str]:
        """The hashes of the job's files. Runtimes that share a cache pin these for one another."""
        return {*(self._loaded.parts.hashes if self._loaded else ()), *self._versions}

    @property
    def bytes_down(self) -> int:
        return self._cache.bytes_down

    def enrolment(self, credential: str) -> Enrolment:
        return enrolment_of(credential, self._options.engine, self._types)

    def choose(self, welcome: EnrolmentResponse) -> BundleParts:
        """Return the lean bundle if the host offers one, unless the device already has the whole."""
        if welcome.lean and not self._cache.has(welcome.bundle):
            return welcome.lean
        return BundleParts(bundle=welcome.bundle)

    def inspect(self, parts: BundleParts, download: Download, policy: PrivacyPolicy = ANY_TERMS) -> Manifest:
        """Fetch and verify a bundle, and return its manifest, or raise the reason why it can never train here.

        No detached file is fetched and no program runs, so a job that is declined at this point has cost little.
        """
        with self._fetching:
            if self._loaded is None or (self._loaded.parts, self._loaded.policy) != (parts, policy):
                if not self._cache.has(parts.bundle):  # The bundles of jobs that were declined must not pile up.
                    self._cache.keep_only(parts.hashes)
                path = self._cache.fetch(parts.bundle, download, what="the bundle", limit=MAX_UNPACKED_BYTES)
                bundle = Bundle(path, signers=self._signers, may_be_lean=bool(parts.detached))
                self._loaded = self._assemble(parts, bundle, policy)
            return self._loaded.model.manifest

    def require_room(self) -> None:
        """Raise ResourceError unless the device has the memory and the disk for the bundle that `inspect` accepted."""
        require_room(self.model.manifest, self.parts, self._cache, self._options.allowance)

    def load(self, download: Download) -> None:
        """Complete the bundle that `inspect` has accepted, and download those detached files that the cache lacks."""
        assert self._loaded
        with self._fetching:
            bundle, parts = self._loaded.model.bundle, self._loaded.parts
            offered = {blob.sha256: blob for blob in parts.detached}
            for name, sha256 in bundle.lacking.items():
                if sha256 not in offered:
                    raise BundleError(f"the host does not offer the {name} that its bundle lists; tell its operator")
                limit = _most_bytes(bundle.manifest)
                bundle.attach(name, self._cache.fetch(offered[sha256], download, what=name, limit=limit))
            self._cache.mark_loaded(parts.hashes)

    def run_self_test(self) -> None:
        """Run the bundle's self-test, unless it has passed on this very runtime before."""
        assert self._loaded
        if self._loaded.has_passed_self_test:  # This is read without the lock, which a task of another device may hold.
            return
        with self._training:
            if not self._loaded.has_passed_self_test:
                _self_test_once(self._loaded.model, self._cache.note(self._loaded.parts.bundle))
                self._loaded.has_passed_self_test = True

    def weights(self, blob: Blob, download: Download, get_patch: GetPatch = lambda *_: None) -> Tensors:
        """Return a version's weights, and download them first if need be."""
        assert self._loaded
        bundle = self._loaded.model.bundle
        if blob.sha256 == bundle.manifest.files.get(WEIGHTS):
            return bundle.starting_weights
        with self._fetching:
            if blob.sha256 not in self._versions:
                while len(self._versions) >= self._versions_kept:
                    del self._versions[next(iter(self._versions))]
                if any(spec.by_row for spec in bundle.manifest.weights):
                    self._patch_to(blob, get_patch)
                self._cache.keep_only({*self._loaded.parts.hashes, blob.sha256})
                limit = bundle.unpacked_size(WEIGHTS) + _ROOM_FOR_METADATA
                path = self._cache.fetch(blob, download, what="the weights", limit=limit)
                try:
                    payload = tensors.decode(read_verified(path, blob.sha256) or b"")
                    self._versions[blob.sha256] = Codec.of_downloads(bundle.manifest).decode(payload)
                except ValueError as error:
                    raise BundleError(f"the host's weights are unreadable ({error}); tell its operator") from error
            return self._versions[blob.sha256]

    def _patch_to(self, blob: Blob, get_patch: GetPatch) -> None:
        """Try to make a version from the one that was last fetched, or else from the bundle's own weights."""
        bundle, note, held = self.model.bundle, self._cache.note(self.parts.bundle, "weights"), ""
        with suppress(OSError, UnicodeError):
            held = note.read_text("ascii")
        if not self._cache.has(blob):
            old: bytes | memoryview | None = self._cache.read(held)
            if old is None:
                old, held = bundle.read(WEIGHTS), bundle.manifest.files[WEIGHTS]
            if len(old) == blob.size and (patch := get_patch(blob, held)):
                self._cache.patch(blob, old, patch)
        with suppress(OSError):  # Without the note, the next patch is only larger.
            note.write_text(blob.sha256)

    def why_idle(self, data: DataSource) -> Idle | None:
        """Return why `data` gives a device no place in a round. It runs no component, so it waits for no task."""
        assert self._loaded
        return self._loaded.pipeline.why_idle(data)

    @contextmanager
    def pipeline(self) -> Iterator[Pipeline]:
        """Lend the pipeline to one task at a time."""
        assert self._loaded
        with self._training:
            yield self._loaded.pipeline

    def _assemble(self, parts: BundleParts, bundle: Bundle, policy: PrivacyPolicy) -> _LoadedBundle:
        options = self._options
        for name in bundle.manifest.component_types:
            if name not in self._types and f"{name.partition('.')[0]}.*" not in self._types:
                raise ConfigError(f"the job needs the component type {name!r:.80}; give it to Device in `components`")
        model = CompiledModel(bundle, options.engine, options.threads or bundle.manifest.device.threads)
        pipeline = Pipeline(model, options.components, options.in_filters, options.out_filters, policy, self.floors)
        return _LoadedBundle(parts, model, pipeline, policy)


def _most_bytes(manifest: Manifest) -> int:
    """Return a size that no detached file of the bundle can pass: that of all its tensors, and a header."""
    data = sum(math.prod(spec.shape) * np.dtype(spec.dtype).itemsize for spec in manifest.weights)
    return data + MAX_MANIFEST_BYTES


def _self_test_once(model: CompiledModel, note: Path) -> None:
    passed = f"passed on {model.runtime}, NumPy {np.__version__}, {platform.machine()}, {model.threads}\n".encode()
    with suppress(OSError):
        if note.read_bytes() == passed:
            return
    run_self_test(model)
    write_atomically(note, passed)
