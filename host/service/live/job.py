"""One job being served."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Self

from device_runtime.bundle.archive import Bundle
from device_runtime.protocol.exchange import Acknowledgement, Blob, Enrolment, Orders, Welcome
from host.coordinator.records import RoundRecord, RunSummary
from host.service.live.settings import JobSettings
from host.service.live.status import DeviceInfo, JobStatus


class LiveJob:
    """Call every method from the event loop. Each refusal is a `Refused`."""

    id: str
    name: str
    token: str
    """The link's."""
    signer: str
    """Of the bundle that is served, which on a resume is the run's own and not the one given."""
    bundle: Blob
    max_upload_bytes: int
    spool: Path

    @classmethod
    @asynccontextmanager
    async def open(
        cls, folder: Path, bundle: Bundle, settings: JobSettings, *, overwrite: bool = False
    ) -> AsyncIterator[Self]:
        """On the way out it commits what is pending and writes the results. `summary` works after that too."""
        raise NotImplementedError
        yield

    async def enrol(self, token: str, enrolment: Enrolment) -> Welcome:
        raise NotImplementedError

    def authenticate(self, credential: str) -> str:
        raise NotImplementedError

    async def check_in(self, device: str) -> Orders:
        raise NotImplementedError

    def blob(self, sha256: str) -> Path:
        raise NotImplementedError

    def admit(self, device: str, ticket: str) -> None:
        """Raise if the body need not be read. A duplicate passes, and `submit` then ignores its body."""
        raise NotImplementedError

    async def submit(self, device: str, ticket: str, body: Path | bytes) -> Acknowledgement:
        """A file is the caller's to delete afterwards."""
        raise NotImplementedError

    async def pause(self) -> None:
        raise NotImplementedError

    async def resume(self) -> None:
        raise NotImplementedError

    async def cancel(self) -> None:
        raise NotImplementedError

    async def revoke(self, device: str) -> None:
        raise NotImplementedError

    async def rotate_token(self) -> str:
        raise NotImplementedError

    def status(self) -> JobStatus:
        raise NotImplementedError

    def devices(self, after: str | None = None, limit: int = 100) -> list[DeviceInfo]:
        raise NotImplementedError

    def weights_of(self, version: int) -> Path:
        raise NotImplementedError

    def history(self) -> list[RoundRecord]:
        raise NotImplementedError

    async def finished(self) -> None:
        """Raises EdgeError if the model diverged."""
        raise NotImplementedError

    async def everyone_told(self) -> None:
        raise NotImplementedError

    def summary(self) -> RunSummary:
        raise NotImplementedError
