"""Workers that outlast a run, for a caller that plays many short runs and would otherwise start them for each."""

from collections.abc import Callable
from typing import Any, Self

from edge_sdk.emulator.backends.base import Backend, Handler, Worker, WorkerDied


class WarmBackend(Backend):
    """Lends the workers of another back end. Enter it once, around all the runs."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._idle: dict[int, Worker] = {}

    def __enter__(self) -> Self:
        self._backend.__enter__()
        self._capacity = self._backend.capacity()  # A cluster would not count what idle workers hold.
        return self

    def __exit__(self, *error: object) -> None:
        try:
            while self._idle:
                _end(self._idle.popitem()[1])
        finally:
            self._backend.__exit__(*error)

    def capacity(self) -> int:
        return self._capacity

    def share(self, value: Any) -> Any:
        return self._backend.share(value)

    def spawn(self, index: int, handler: Handler) -> Worker:
        worker = self._idle.pop(index, None) or self._backend.spawn(index, _Replaceable())
        return _Loan(worker, handler, lambda: self._idle.update({index: worker}))


class _Replaceable:
    """A handler that passes each call on to the last handler that came with one."""

    def __call__(self, shared: Any, call: tuple[Handler | None, Any]) -> Any:
        handler, item = call
        if handler is not None:
            self._handler = handler
        return self._handler(shared, item)


class _Loan(Worker):
    """One run's use of a worker. The worker itself is killed only if it is at work, and otherwise goes back."""

    def __init__(self, worker: Worker, handler: Handler, give_back: Callable[[], None]) -> None:
        self._worker, self._give_back = worker, give_back
        self._unsent: Handler | None = handler
        self._is_busy = self._is_over = self._is_lost = False

    def run(self, shared: Any, item: Any) -> Any:
        self._is_busy = True  # It is set first, so that a `kill` from another thread is seen here or sees it.
        try:
            if self._is_over:
                raise WorkerDied("was stopped")
            handler, self._unsent = self._unsent, None
            return self._worker.run(shared, (handler, item))
        except BaseException:
            self._is_lost = True
            raise
        finally:
            self._is_busy = False

    def kill(self) -> None:
        self._is_over = True
        if self._is_busy:
            self._is_lost = True
            self._worker.kill()

    def close(self) -> None:
        if self._is_lost:
            _end(self._worker)
        else:
            self._give_back()


def _end(worker: Worker) -> None:
    worker.kill()
    worker.close()
