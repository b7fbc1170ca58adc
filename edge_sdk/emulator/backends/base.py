"""The seam between the emulator and wherever its workers run, and what the built-in back ends share.

A back end only carries calls. Order, rerunning, errors and logs are the pool's business, and so the same for all.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self

from device_runtime.errors import EdgeError
from device_runtime.machine import usable_cores

Handler = Callable[[Any, Any], Any]
"""`handler(shared, item)`. It is small and can be pickled until its first call, and has state from then on."""

# A worker's process starts with these variables, on any back end.
ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1"
)

# Otherwise glibc hands each model-sized array back to the kernel, and the next device faults it in again.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(256 << 20)}


class WorkerDied(EdgeError):
    """A worker is gone. The message completes the words "a worker", as in "process exited with status 7"."""


class Worker(ABC):
    """One place that keeps one handler. It is given one call at a time."""

    @abstractmethod
    def run(self, shared: Any, item: Any) -> Any:
        """Wait for `handler(value, item)`, where `shared` is what `Backend.share` made of `value`.

        The same `shared` comes with many items in a row. If the worker is gone, raise `WorkerDied`.
        """

    def kill(self) -> None:  # noqa: B027
        """Make `run` raise `WorkerDied`, now and from now on. Another thread or a signal handler may call this."""

    def close(self) -> None:  # noqa: B027
        """Free what is left. It is called once, after `kill`, when no `run` is in progress."""


class Backend(ABC):
    """Makes workers. It is a context manager, entered before the job is prepared and left after the run."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:  # noqa: B027
        pass

    def capacity(self) -> int:
        """How many workers to start if `emulator.workers` does not say."""
        return usable_cores()

    def share(self, value: Any) -> Any:
        """A handle on what many calls read and none changes: the data, or a round's weights.

        It is dropped when no longer needed, so free what it holds when it is garbage collected.
        """
        return value

    @abstractmethod
    def spawn(self, index: int, handler: Handler) -> Worker:
        """A new worker, or a replacement for a dead one of the same `index`. Several threads may call this at once.

        Return quickly, and leave any waiting to the first `run`, which `kill` can interrupt.
        """
