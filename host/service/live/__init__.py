"""One job, served from one run folder: every update counts exactly once, through crashes. No HTTP in here."""

from host.service.live.job import LiveJob
from host.service.live.settings import JobSettings
from host.service.live.status import Counters, DeviceInfo, JobStatus

__all__ = ["Counters", "DeviceInfo", "JobSettings", "JobStatus", "LiveJob"]
