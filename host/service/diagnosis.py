"""Why a job that is running makes no version, in words for its operator, and devices' failures in the log."""

import logging

from device_runtime.protocol.messages import Cause, Report, cause_of
from host import figures
from host.service.logs import log
from host.service.roster import DeviceRegistry
from host.service.state import ServedState
from host.service.status import Hindrance

GRACE_SECONDS = 5.0
"""A round that is younger than this may simply be gathering its devices."""

_IDLE_WORDS = {cause.value: cause.words for cause in Cause} | {
    "ineligible": "it does not meet the job's eligibility",
    "too_little_memory": "it has less memory than the bundle needs; start the job with a lower device.max_memory",
    "too_little_disk": "it has no room on its disk for the bundle; shrink that with model.frozen_dtype",
}


def seconds_since_version(state: ServedState) -> float:
    began = state.progress.round_began if state.coordinator.version else 0.0
    return 0.0 if began is None else state.clock.now() - began


def hindrance_in(state: ServedState, usual_seconds: float) -> Hindrance | None:
    """Return what holds the round up, or None if it only awaits tasks that are out. A round takes `usual_seconds`."""
    if state.phase != "running":
        return None
    if not state.roster.updates:
        return Hindrance(kind="waiting", reason="no device has joined yet; give devices the link")
    if not state.roster.active:
        return Hindrance(
            kind="waiting", reason="every device has left, retired or been revoked; give new ones the link"
        )
    if state.streak.looks_grave:
        return Hindrance(kind="failing", reason=str(state.streak))
    standing_by = _standing_by(state.roster)
    if sum(map(len, state.roster.idle.values())) == state.roster.active:
        return Hindrance(kind="waiting", reason=f"no device can train yet{standing_by}")
    if state.progress.round_began is not None and seconds_since_version(state) < GRACE_SECONDS:
        return None
    reason = _absence(state, usual_seconds) or _shortage(state)
    return Hindrance(kind="waiting", reason=reason + standing_by) if reason else None


def _standing_by(roster: DeviceRegistry) -> str:
    """Return a further sentence for each reason that devices have given for standing by."""
    return "".join(
        f". {figures.count(len(devices), 'device')} standing by, each because {_IDLE_WORDS[reason]}"
        for reason, devices in roster.idle.items()
        if devices
    )


def _absence(state: ServedState, usual_seconds: float) -> str | None:
    roster, now = state.roster, state.clock.now()
    if len(roster.unheard) == roster.active and not state.coordinator.devices_at_work:
        return (
            f"{figures.count(roster.active, 'device')} joined, and none has asked for work; "
            "their data may not fit the model, or in a browser they may have no budget left or not have pressed Start"
        )
    silence = now - next(reversed(roster.recent.values()), state.clock.started_at)
    at_work = len(state.coordinator.devices_at_work)
    if silence < max(GRACE_SECONDS, 2 * usual_seconds if at_work else 0):
        return None
    if at_work:
        return f"no device has been heard from lately; the {at_work:,} with a task may be training, or may have left"
    return "no device has been heard from lately, so the fleet has left, is asleep, or cannot reach the host"


def _shortage(state: ServedState) -> str | None:
    coordinator, federation = state.coordinator, state.federation
    can_refill = federation.mode == "async" and not coordinator.participation  # One device may send every update.
    if can_refill or (taking_part := coordinator.tally.updates + len(coordinator.devices_at_work)) >= federation.cohort:
        return None
    reason = f"too few devices: {taking_part:,} of the {federation.cohort:,} that a round takes"
    if barred := len(state.roster.barred):
        reason += f", and the privacy limits on participation keep {barred:,} out"
    if state.streak.length:
        reason += f". {state.streak}"
    if federation.mode == "sync":
        timeout = figures.duration(federation.round_timeout)
        reason += f". A round settles for {figures.count(federation.min_updates, 'update')} after {timeout}"
    return reason


class FailureLog:
    """Logs one failure in each round, since a fault of the job itself would fail every task."""

    def __init__(self, event: str) -> None:
        self._event = event
        self._logged_at: int | None = None

    def note(self, state: ServedState, device: str, report: Report) -> None:
        if self._logged_at != state.coordinator.version:
            self._logged_at = state.coordinator.version
            cause = cause_of(report)
            log(self._event, logging.WARNING, job=state.progress.id, device=device, cause=cause, reason=cause.words)
