"""Reading and writing the `.edge` zip, and reading the trained weights that lie beside one.

Nothing in a bundle is used before its signature and its hashes have been checked.

A *lean* bundle is the same zip without its two *detached* files, the frozen and the starting weights. The signed
manifest still lists their hashes, so they can travel apart from it, and jobs that have the same ones can share them.
"""

import hashlib
import json
import os
import re
import struct
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from pydantic import ValidationError

from device_runtime import narrow, tensors
from device_runtime.bundle import BUNDLE
from device_runtime.bundle.manifest import FORMAT_VERSION, Manifest
from device_runtime.bundle.migration import MIGRATED_VERSION, migrate
from device_runtime.bundle.signers import Signers, fingerprint
from device_runtime.errors import BundleError, ConfigError, EdgeError
from device_runtime.files import open_file, replacing, sha256_of
from device_runtime.mapping import CHUNK_BYTES, MappedFile, in_chunks, map_verified, release
from device_runtime.schema import explain
from device_runtime.tensors import Tensors

MANIFEST = "manifest.json"
SIGNATURE = "manifest.sig"
TRAIN_CONFIG = "train_config.json"
WEIGHTS = "weights.safetensors"
FROZEN = "frozen.safetensors"
LOCAL = "local.safetensors"
SELF_TEST = "self_test.json"
PREDICTION = "predict.json"
PREDICTION_CONSTANTS = "predict.safetensors"
ADAPTER = "adapter.json"
LAYERS = "layers.json"
TRANSFORMS = "transforms.json"
DETACHED = FROZEN, WEIGHTS
MAX_UNPACKED_BYTES = 4 << 30
MAX_MANIFEST_BYTES = 16 << 20
MAX_FILES = 1024

Content = bytes | memoryview | Tensors
"""What a file holds. Tensors are stored as safetensors, a chunk at a time."""

_MAX_HEADER_BYTES = 100_000_000  # The safetensors format's own limit.
_ALIGNMENT = 64
_CHECKSUM_BYTES = 8  # The zip's comment, which ends the file: the CRC-32 of all before it, in hex.
_LOCAL_HEADER = struct.Struct("<26xHH")  # The fixed part, ending in the lengths of the name and the extra field.
_ZIP_FAULTS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, ValueError, struct.error)


class Bundle:
    """A verified bundle. Its tensors are views of the mapped file, so only the pages in use take memory."""

    def __init__(self, path: Path | str, *, signers: Signers | None = None, may_be_lean: bool = False) -> None:
        """Open and verify `path`. A key inside a bundle proves nothing, so pass the `signers` to expect."""
        self.path = Path(path)
        self._attached: dict[str, MappedFile] = {}
        try:
            with self.path.open("rb") as file:
                self._map = MappedFile(file)
                with zipfile.ZipFile(file) as archive:
                    self._members = self._index(archive.infolist())
                fields = self._verify_signature(signers)
                self.format_version: int = fields.get("format_version", 0)
                """The format in which the file is stored. `manifest` is always in today's."""
                self.manifest = self._read_manifest(fields, file)
                self._verify_files(file, DETACHED if may_be_lean else ())
                self._verify_checksum(file)
        except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
            raise BundleError(f"cannot read {self.path}: {error.strerror}; check the path") from error
        except (*_ZIP_FAULTS, OSError) as error:
            raise self._damaged(f"it is not a whole bundle ({error})") from error

    @property
    def signer(self) -> str:
        """The fingerprint of the key that signed the bundle."""
        return fingerprint(bytes.fromhex(self.manifest.signer))

    @property
    def signed_digest(self) -> str:
        """The hash of the signed text, by which a succession of keys vouches for the bundle."""
        return hashlib.sha256(self.read(MANIFEST)).hexdigest()

    @property
    def lacking(self) -> dict[str, str]:
        """The signed hash of each file that a lean bundle has yet to `attach`, by name."""
        at_hand = self._members.keys() | self._attached.keys()
        return {name: sha256 for name, sha256 in self.manifest.files.items() if name not in at_hand}

    @property
    def train_config(self) -> dict[str, Any]:
        try:
            return json.loads(bytes(self.read(TRAIN_CONFIG)))
        except (RecursionError, ValueError) as error:
            raise self._damaged(f"{TRAIN_CONFIG} is not JSON") from error

    @cached_property
    def starting_weights(self) -> Tensors:
        """Version 0 of every tensor that the host holds: all but the frozen and the local."""
        return self.read_tensors(WEIGHTS)

    @cached_property
    def frozen(self) -> Tensors:
        return self.read_tensors(FROZEN)

    @cached_property
    def local(self) -> Tensors:
        """The starting values of the tensors that each device keeps for itself."""
        return self.read_tensors(LOCAL) if LOCAL in self.manifest.files else {}

    def attach(self, name: str, path: Path) -> None:
        """Verify the file at `path` as the detached file `name`, and map it."""
        if (mapped := map_verified(path, self.manifest.files[name])) is None:
            raise self._damaged(f"{name} does not match its hash")
        self._attached[name] = mapped

    def release(self) -> None:
        """Give back the memory of every page that has been read. The tensors stay valid."""
        for mapped in (self._map, *self._attached.values()):
            mapped.release()

    def write_to(self, file: BinaryIO, *, lean: bool = False) -> None:
        """Write the bundle, whole or lean, under its own signature. The `file` must be readable too."""
        left_out = self.detachable() if lean else {}
        names = MANIFEST, SIGNATURE, *(name for name in self.manifest.files if name not in left_out)
        _write_zip(file, ((name, self.read(name)) for name in names))

    def completed(self, weights: Tensors) -> Tensors:
        """Return `weights` with the frozen tensors added, and the starting local ones unless it has its own."""
        return self.frozen | self.local | weights

    def state_dict(self, weights: Tensors) -> Tensors:
        """Return `weights` completed to every `state_dict` name, tied names included, with narrow tensors widened."""
        return narrow.state_dict(self.manifest.weights, self.completed(weights))

    def model_file(self, weights: Tensors, metadata: dict[str, str] | None = None) -> Iterator[memoryview]:
        """Yield the safetensors file of that `state_dict` in chunks, without ever holding it in memory."""
        state = narrow.deferred_state_dict(self.manifest.weights, self.completed(weights))
        return tensors.encode_in_parts(state, metadata)

    def sizes(self) -> dict[str, int]:
        """Return the number of bytes that each file takes in the bundle."""
        return {name: member.compress_size for name, member in self._members.items()}

    def unpacked_size(self, name: str) -> int:
        return len(self._attached[name]) if name in self._attached else self._members[name].file_size

    def detachable(self) -> dict[str, range]:
        """Return where each file that a lean bundle leaves out lies in this one. A compressed file is not left out."""
        return {name: span for name in DETACHED if name in self._members and (span := self._span(name))}

    def read(self, name: str) -> bytes | memoryview:
        if name in self._attached:
            return memoryview(self._attached[name])
        if name not in self._members:
            raise self._damaged(f"it has no {name}")
        member, start = self._members[name], self._start_of(name)
        packed = memoryview(self._map)[start : start + member.compress_size]
        if member.compress_type == zipfile.ZIP_STORED:
            return packed
        return zlib.decompressobj(-zlib.MAX_WBITS).decompress(packed, member.file_size + 1)

    def read_tensors(self, name: str) -> Tensors:
        try:
            return tensors.decode(self.read(name))
        except ValueError as error:
            raise self._damaged(f"{name} is unreadable ({error})") from error

    def _span(self, name: str) -> range | None:
        """Return where a file's own bytes lie in the bundle, or None if it is compressed."""
        member, start = self._members[name], self._start_of(name)
        return range(start, start + member.file_size) if member.compress_type == zipfile.ZIP_STORED else None

    def _start_of(self, name: str) -> int:
        header = self._members[name].header_offset
        return header + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack_from(self._map, header))

    def _index(self, members: list[zipfile.ZipInfo]) -> dict[str, zipfile.ZipInfo]:
        if len(members) > MAX_FILES or sum(member.file_size for member in members) > MAX_UNPACKED_BYTES:
            raise self._damaged(f"it is past the limit of {MAX_FILES} files and {MAX_UNPACKED_BYTES >> 30} GiB")
        by_name = {member.filename: member for member in members}
        for member in members:
            name = member.filename
            if by_name[name] is not member or name.startswith(".") or any(mark in name for mark in "/\\:"):
                raise self._damaged(f"it holds a repeated or unsafe name, {name!r}")
            limit = MAX_MANIFEST_BYTES if name in (MANIFEST, SIGNATURE) else MAX_UNPACKED_BYTES
            if member.file_size > limit:
                raise self._damaged(f"{name} is past the limit of {limit >> 20} MiB")
            stored = member.compress_type == zipfile.ZIP_STORED and member.compress_size == member.file_size
            if not stored and member.compress_type != zipfile.ZIP_DEFLATED:
                raise self._damaged(f"{name} is neither stored nor deflated")
        return by_name

    def _verify_signature(self, signers: Signers | None) -> dict[str, Any]:
        text = bytes(self.read(MANIFEST))
        try:
            fields = json.loads(text)
            key = bytes.fromhex(fields["signer"])
            Ed25519PublicKey.from_public_bytes(key).verify(bytes(self.read(SIGNATURE)), text)
        except (InvalidSignature, KeyError, TypeError, ValueError) as error:
            raise self._damaged("its signature does not match its manifest") from error
        if signers and not signers.accept(key, text):
            problem = f"was not signed by the expected key, {signers.current}"
            raise BundleError(f"{self.path} {problem}; get it from its publisher")
        return fields

    def _read_manifest(self, fields: dict[str, Any], file: BinaryIO) -> Manifest:
        if (version := self.format_version) == MIGRATED_VERSION:
            try:
                self._verify_file(file, TRAIN_CONFIG, fields["files"][TRAIN_CONFIG])
                fields = migrate(fields, self.train_config)
            except (AttributeError, ConfigError, KeyError, TypeError, ValueError) as error:
                raise self._damaged(f"it is not a bundle of format {version} ({error!s:.200})") from error
        elif version != FORMAT_VERSION:
            raise BundleError(f"{self.path} has format {version}, and this release reads {FORMAT_VERSION}; upgrade it")
        try:
            return Manifest.model_validate(fields)
        except ValidationError as error:
            raise BundleError(f"{self.path} needs a newer release: in {MANIFEST}, {explain(error)}") from error

    def _verify_files(self, file: BinaryIO, optional: Collection[str]) -> None:
        files = {
            name: each for name, each in self.manifest.files.items() if name in self._members or name not in optional
        }
        if strays := self._members.keys() ^ {MANIFEST, SIGNATURE, *files}:
            raise self._damaged(f"its files differ from its manifest in {min(strays)}")
        for name, expected in files.items():
            self._verify_file(file, name, expected)

    def _verify_file(self, file: BinaryIO, name: str, expected: str) -> None:
        span = self._span(name)
        if sha256_of(_chunks(file, span.start, len(span)) if span else [self.read(name)]) != expected:
            raise self._damaged(f"{name} does not match its hash")

    def _verify_checksum(self, file: BinaryIO) -> None:
        """Check the zip's own headers and padding, which are all that the signature does not cover."""
        if _checksum(file, len(self._map) - _CHECKSUM_BYTES) != self._map[-_CHECKSUM_BYTES:]:
            raise self._damaged("its checksum is wrong, or it was zipped again")

    def _damaged(self, reason: str) -> BundleError:
        return BundleError(f"{self.path} is truncated or altered: {reason}; package it again, or fetch a fresh copy")


def _chunks(file: BinaryIO, start: int, size: int) -> Iterator[bytes]:
    """Yield a part of the file. Reading it from the map would make all of it resident in memory."""
    file.seek(start)
    while chunk := file.read(min(size, CHUNK_BYTES)):
        size -= len(chunk)
        yield chunk


def _parts(content: Content) -> Iterator[memoryview]:
    return tensors.encode_in_parts(content) if isinstance(content, dict) else in_chunks(content)


def _size(content: Content) -> int:
    return tensors.encoded_size(content) if isinstance(content, dict) else len(content)


def _checksum(file: BinaryIO, size: int) -> bytes:
    crc = 0
    for chunk in _chunks(file, 0, size):
        crc = zlib.crc32(chunk, crc)
    return b"%08x" % crc


def write_bundle(path: Path, manifest: Manifest, files: Mapping[str, Content], key: Ed25519PrivateKey) -> None:
    """Hash `files` into the manifest, sign it, and write everything. The same inputs give the same bytes."""
    if (size := sum(map(_size, files.values()))) > MAX_UNPACKED_BYTES - MAX_MANIFEST_BYTES:
        raise BundleError(
            f"the bundle would take {size / 2**30:.1f} GiB, past the limit of {MAX_UNPACKED_BYTES >> 30} GiB; "
            "store the frozen weights in fewer bits, with model.frozen_dtype, or use a smaller model"
        )
    text = _standard_json(_hashed(manifest, files, key))
    with replacing(path) as file:
        _write_zip(file, {MANIFEST: text, SIGNATURE: key.sign(text), **files}.items())


def as_written(manifest: Manifest, files: Mapping[str, Content], key: Ed25519PrivateKey) -> Manifest:
    """Return the manifest that the bundle would have, if `write_bundle` wrote it."""
    return Manifest.model_validate(json.loads(_standard_json(_hashed(manifest, files, key))))


def _hashed(manifest: Manifest, files: Mapping[str, Content], key: Ed25519PrivateKey) -> Manifest:
    hashes = {name: sha256_of(_parts(content)) for name, content in files.items()}
    return manifest.replace(signer=key.public_key().public_bytes_raw().hex(), files=hashes)


def _standard_json(manifest: Manifest) -> bytes:
    """Return JSON that any client can parse. An infinity among a component's arguments is a number that overflows."""

    def spelled(token: re.Match[str]) -> str:
        if token[0] == "NaN":
            raise ConfigError("an argument of a component or a metric is NaN, which JSON lacks; give null in its place")
        return "1e999" if token[0] == "Infinity" else token[0]

    return re.sub(r'"(?:[^"\\]|\\.)*"|Infinity|NaN', spelled, manifest.model_dump_json()).encode()


def _write_zip(file: BinaryIO, files: Iterable[tuple[str, Content]]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        archive.comment = bytes(_CHECKSUM_BYTES)
        for name, content in files:
            member = zipfile.ZipInfo(name)
            member.external_attr, member.file_size = 0o644 << 16, _size(content)
            if name.endswith(".safetensors"):  # Stored and aligned, to be mapped in place.
                zip64 = 20 if member.file_size * 1.05 > zipfile.ZIP64_LIMIT else 0
                padding = -(file.tell() + _LOCAL_HEADER.size + len(name) + 4 + zip64) % _ALIGNMENT
                member.extra = struct.pack(f"<HH{padding}x", 0xD935, padding)  # Android's zipalign uses this tag.
            else:
                member.compress_type = zipfile.ZIP_DEFLATED
            with archive.open(member, "w") as opened:
                opened.writelines(_parts(content))
    end = file.seek(-_CHECKSUM_BYTES, os.SEEK_END)
    checksum = _checksum(file, end)
    file.seek(end)
    file.write(checksum)


def read_state_dict(path: Path, bundle: Bundle, error: type[EdgeError], *, whose: str, fix: str) -> Tensors:
    """Read a file of every `state_dict` name, and raise `error` unless it fits `bundle`. Tied names share an array."""
    blanks = ((spec, np.broadcast_to(np.zeros((), spec.dtype), spec.shape)) for spec in bundle.manifest.weights)
    expected = {name: blank for spec, blank in blanks for name in (spec.name, *spec.aliases)}
    with open_file(path, error) as file:
        content = file.read(min(path.stat().st_size, tensors.size_in_bytes(expected) + _MAX_HEADER_BYTES))
    try:
        found = tensors.decode(content)
    except ValueError as cause:
        raise error(f"{path} is truncated or is not {whose} model; {fix}") from cause
    if fault := tensors.misfit(found, expected) or _inconsistency(found, bundle):
        raise error(f"{path} is not {whose} model: {fault}; {fix}")
    return {name: found[spec.name] for spec in bundle.manifest.weights for name in (spec.name, *spec.aliases)}


def _inconsistency(found: Tensors, bundle: Bundle) -> str | None:
    for spec in bundle.manifest.weights:
        array = found[spec.name]
        if spec.kind == "shared" and not np.isfinite(array).all():
            return f"{spec.name!r} holds NaN or infinity"
        if spec.kind == "frozen" and not np.array_equal(array, narrow.tensor_of(spec, bundle.frozen), equal_nan=True):
            return f"{spec.name!r} is frozen, but differs from the one in {BUNDLE}"
        if untied := [alias for alias in spec.aliases if not np.array_equal(found[alias], array, equal_nan=True)]:
            return f"{untied[0]!r} is tied to {spec.name!r}, but differs from it"
        release(bundle.frozen.get(part.name) for part in spec.parts)
    return None
