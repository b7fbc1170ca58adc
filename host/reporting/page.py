"""A view as HTML. All its words are in the markup, so a page can be read without the script that draws its charts."""

from __future__ import annotations

import base64
import hashlib
import re
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from device_runtime.files import write_atomically
from host.reporting.run import ReportedRun, State
from host.reporting.view import PageView, view_of

if TYPE_CHECKING:
    import jinja2

_STATIC = Path(__file__).parent / "static"

_ENDING = re.compile(
    rb'<script type="application/json" id="summary"(?: data-state="(?P<state>\w+)")?>(?P<summary>[^<]*)</script>'
)

_STATES: dict[bytes, State] = {b"cancelled": "cancelled", b"failed": "failed", b"running": "saved", b"paused": "saved"}
"""The endings that a summary cannot tell from `interrupted`. A job that was downloaded in mid-run has none yet."""


def write_report(path: Path, run: ReportedRun) -> None:
    write_atomically(path, page(view_of(run), run))


def page(view: PageView, of: ReportedRun | None = None) -> bytes:
    """Render a view as one file, whose content security policy lets it fetch nothing.

    The page embeds the summary of the run that it is `of`, for `ending_in` to read back.
    """
    return page_of("contents.html", view, of)


def page_of(body: str, view: object, of: ReportedRun | None = None) -> bytes:
    """Render such a file, with the template `body` inside it. The view needs a `title`."""
    script, style, licences = (
        (_STATIC / name).read_text(encoding="utf-8") for name in ("report.js", "report.css", "LICENSES.txt")
    )
    policy = f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; base-uri 'none'"
    values = {"policy": policy, "script": script, "style": style, "licences": licences}
    return _render("page.html", body=body, view=view, of=of, **values)


def plain_page(template: str, **values: object) -> bytes:
    """Render a page that has the report's style, and that runs and fetches nothing."""
    style = (_STATIC / "report.css").read_text(encoding="utf-8")
    policy = f"default-src 'none'; style-src {_hash(style)}; base-uri 'none'"
    return _render(template, policy=policy, style=style, **values)


def contents(view: PageView) -> bytes:
    """Render the part of a dashboard that is refreshed, under the title that clients/web/page/dashboard gives it."""
    return _render("contents.html", view=view, is_titled=True)


def ending_in(report: bytes) -> tuple[bytes, State | None]:
    """Return the summary that a report embeds, as JSON, and the run's state. The JSON is empty if there is none.

    A run's best version and baseline are recorded nowhere else.
    """
    found = _ENDING.search(report)
    return (found["summary"], _STATES.get(found["state"])) if found else (b"", None)


def _render(template: str, **values: object) -> bytes:
    return _templates().get_template(template).render(values).encode(errors="replace")


@cache
def _templates() -> jinja2.Environment:
    import jinja2  # It is imported late, since `inspect` uses this package without the host extra.

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    templates.filters["grouped"] = "{:,}".format
    return templates


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
