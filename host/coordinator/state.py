"""A coordinator as a value. Its size follows the devices at work and the buffer, never the population."""

from typing import NamedTuple

from device_runtime.protocol.messages import Task
from device_runtime.schema import Schema
from host.coordinator.tally import Tally


class Assignment(NamedTuple):
    device: str
    task: Task
    expires: float


class Rest(NamedTuple):
    """The pause after a report that brought no update."""

    device: str
    ticket: str
    until: float


class CoordinatorState(Schema):
    version: int
    now: float
    serial: int
    tally: Tally
    assignments: tuple[Assignment, ...] = ()
    """The open ones, oldest first."""
    rests: tuple[Rest, ...] = ()
    buffer: tuple[str, ...] = ()
    """The tickets of the updates that the next version will take."""
    senders: tuple[str, ...] = ()
    """The devices behind the latest updates, as far back as the policy looks."""
    since: float | None = None
    """When the policy's timer started."""
    is_crowded: bool = False
    """Whether a device has been turned away for want of a place, since the last task went out."""
