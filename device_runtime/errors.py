"""Mistakes that a user can mend, and the words for their messages.

A command prints an `EdgeError` without a traceback. Any other exception is a bug of ours.
"""

import difflib
import sysconfig
import traceback
from collections.abc import Iterable
from functools import cache
from pathlib import Path

PACKAGES = ("device_runtime", "edge_sdk", "exporters", "host")
"""The packages that Edge SDK installs. They tell its own code and warnings from a user's."""

FOLDERS = tuple(Path(__file__).parents[1] / package for package in PACKAGES)


class EdgeError(Exception):
    """A mistake that a user can mend. The message names the file, the place and the fix."""


class ConfigError(EdgeError):
    """A train config that cannot be resolved."""


class ConfigErrorAt(ConfigError):
    """A fault in a train config whose `place` is known: the keys and indices that lead to it."""

    def __init__(self, message: str, place: tuple[str | int, ...] = ()) -> None:
        super().__init__(message)
        self.place = place


class DataError(EdgeError):
    """Data that cannot be read, or that does not fit the model."""


class BundleError(EdgeError):
    """A bundle that is damaged, altered, or beyond this runtime."""


class TemporaryError(EdgeError):
    """A fault of the surroundings, such as a lack of room. The same command may succeed later."""


class ResourceError(TemporaryError):
    """A job that needs more than the device has. `resource` is `memory` or `disk`, and the amounts are in bytes."""

    def __init__(self, message: str, resource: str, needed: int, available: int) -> None:
        super().__init__(message)
        self.resource, self.needed, self.available = resource, needed, available


def first_line(error: BaseException) -> str:
    """Return the first line of a library's message, to quote within a sentence of ours."""
    return str(error).strip().partition("\n")[0].rstrip(".")


def suggest(name: str, known: Iterable[str]) -> str:
    """Return the fix for an unknown `name`: its closest match, or else the choices."""
    by_folded = {choice.casefold(): choice for choice in known}
    if close := difflib.get_close_matches(name.casefold(), by_folded, n=1):
        return f"did you mean {by_folded[close[0]]!r}?"
    choices = sorted(by_folded.values())
    if not choices:
        return "remove it"
    return f"choose from {', '.join(choices[:20])}{', ...' if len(choices) > 20 else ''}"


def fault_in(error: BaseException, fallback: str) -> str:
    """Return `place: what went wrong`, where the place is the user's last line in the traceback, or else `fallback`."""
    return f"{_line_of(error) or fallback}: {_describe(error)}"


@cache
def is_library(file: str) -> bool:
    """Whether a source file belongs to Python, an installed package or Edge SDK, and so is not the user's own."""
    path = Path(file)
    if file.startswith("<frozen") or {"site-packages", "dist-packages"} & set(path.parts):
        return True
    return any(path.is_relative_to(folder) for folder in (Path(sysconfig.get_path("stdlib")), *FOLDERS))


def _line_of(error: BaseException) -> str | None:
    places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename:
        places.append((error.filename, error.lineno))
    return next((f"{file}, line {line}" for file, line in reversed(places) if not is_library(file)), None)


def _describe(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f'the code exits, with {error.code!r}; move scripts under `if __name__ == "__main__":`'
    return f"{type(error).__name__}: {error.msg if isinstance(error, SyntaxError) else error}"
