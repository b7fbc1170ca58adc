"""Writing to a terminal. Much of the text comes from jobs and bundles, and none of it may act as markup or escapes."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import IO, TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

# Control codes but for tab and newline, the marks that reorder text, and what stands for undecodable bytes.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def inert(text: str) -> str:
    """`text` with whatever a terminal would obey spelt out, as in `\\x1b`."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def inert_line(text: str) -> str:
    """For a name, whose newline could otherwise forge the line below."""
    return inert(text).replace("\n", "\\n")


def console(file: IO[str] | None = None) -> Console:
    """Writes text as it is, unwrapped, to `file` or standard error."""
    from rich.console import Console

    return Console(file=file, stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def print_sheet(rows: Mapping[str, str | Sequence[str]], file: IO[str]) -> None:
    """Headings on the left and their lines on the right. Nothing is wrapped or cut, so that paths can be copied."""
    from rich.text import Text

    out, width = console(file), max(map(len, rows)) + 2
    for heading, lines in rows.items():
        for index, line in enumerate([lines] if isinstance(lines, str) else lines):
            out.print(Text.assemble((("" if index else heading).ljust(width), "bold"), inert_line(line)))
