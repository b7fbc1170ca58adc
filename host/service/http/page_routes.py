"""The routes for browsers: the join page, the dashboard, their files, and a cookie that backs up the privacy ledger.

The pages are built from clients/web/page, and hold nothing of any job.
"""

import re
from datetime import timedelta
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse, PlainTextResponse, RedirectResponse
from starlette.exceptions import HTTPException

from device_runtime.protocol.link import POPULATION_PREFIX
from host.service.access import DASHBOARD
from host.service.errors import Refused
from host.service.http.context import service_of
from host.service.http.transfers import Download, read_small
from host.service.network import is_loopback
from host.store.blobs import CheckedFile

_STATIC = Path(__file__).parents[1] / "static"
# Python's own table of types differs from one system to the next, and a browser runs no module under the wrong one.
_TYPES = {
    ".css": "text/css; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
    ".txt": "text/plain; charset=utf-8",
    ".wasm": "application/wasm",
}
_HEADERS = {
    # The browser itself then stops the page, and its worker, from reaching any other origin.
    "content-security-policy": (
        "default-src 'none'; script-src 'self' 'wasm-unsafe-eval'; worker-src 'self'; connect-src 'self'; "
        "style-src 'self'; img-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    # These two isolate the page, without which WebAssembly has only one thread.
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-embedder-policy": "require-corp",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",  # A browser asks about its copy each time, so it never runs an outdated page.
}

router = APIRouter(tags=["public"])


@router.get(DASHBOARD, response_class=HTMLResponse)
async def dashboard() -> Response:
    """The page on which an operator watches the jobs. It asks for the admin token."""
    return HTMLResponse(_page("dashboard"), headers=_HEADERS)


@router.get("/", include_in_schema=False)
@router.get(f"{DASHBOARD}/", include_in_schema=False)
async def to_the_dashboard(request: Request) -> Response:
    """Redirect to the dashboard by a relative address, which works whatever a proxy puts in front of the path."""
    return RedirectResponse(("." if request.scope["path"] == "/" else "..") + DASHBOARD)


@router.get("/join/{job}", response_class=HTMLResponse)
async def how_to_join(request: Request, job: str) -> Response:
    """The page on which a phone's browser joins the job, or the population, that has this id."""
    service = service_of(request)
    # A program is refused an unknown id. A person gets the page, which says so in a sentence.
    if "text/html" not in request.headers.get("accept", ""):
        (service.population if job.startswith(POPULATION_PREFIX) else service.hosted)(job)
    return HTMLResponse(_page(service.jobs[job].page if job in service.jobs else "join"), headers=_HEADERS)


@router.get("/join/static/{name}", include_in_schema=False)
async def fetch_page_file(name: str) -> Response:
    """Send a file of the pages. It lies beside them, so that they can name it by a relative path behind any proxy."""
    if not (path := _files().get(name)):
        raise HTTPException(404)
    headers = _HEADERS | {"content-type": _TYPES[Path(name).suffix]}
    if path.suffix == ".gz":  # Every browser that can run the page can unpack it.
        headers["content-encoding"] = "gzip"
    return Download(_checked(path), headers=headers)


@cache
def _page(name: str) -> bytes:
    return (_STATIC / f"{name}.html").read_bytes()


@cache
def _files() -> dict[str, Path]:
    named = {path.name.removesuffix(".gz"): path for path in _STATIC.iterdir()}
    return {name: path for name, path in named.items() if Path(name).suffix in _TYPES}


@cache
def _checked(path: Path) -> CheckedFile:
    return CheckedFile.as_found(path)


LEDGER_PATH = "/join/ledger/backup"
"""Where a page stores a copy of the browser's privacy ledger in a cookie, and reads it back.

Safari erases what a script has stored after seven days without a visit, but keeps a cookie that a server has set. Every
port of a host name also has the same cookies. The host neither stores nor interprets the cookie's text.
"""

_COOKIE = "edge-ledger"
_MAX_LEDGER_BYTES = 2000
_LEDGER_TEXT = re.compile(rb"[\w.~+-]+")
_COOKIE_LIFETIME = timedelta(days=400)  # Browsers allow no more. The page renews it at each visit.
_LEDGER_HEADERS = {"cache-control": "no-store", "x-content-type-options": "nosniff"}


@router.get(LEDGER_PATH, include_in_schema=False)
async def read_ledger(request: Request) -> Response:
    if text := request.cookies.get(_COOKIE):
        return PlainTextResponse(text, headers=_LEDGER_HEADERS)
    return Response(status_code=204, headers=_LEDGER_HEADERS)


@router.put(LEDGER_PATH, include_in_schema=False)
async def write_ledger(request: Request) -> Response:
    """Set the cookie. A page of another origin cannot, since a PUT needs a permission that the host does not give."""
    if not _LEDGER_TEXT.fullmatch(text := await read_small(request, _MAX_LEDGER_BYTES)):
        raise Refused("bad_request", "the body is not a ledger; reload the page")
    response = Response(status_code=204, headers=_LEDGER_HEADERS)
    response.set_cookie(
        _COOKIE,
        text.decode(),
        max_age=int(_COOKIE_LIFETIME.total_seconds()),
        path=None,  # The browser then sends it to this route's folder alone, whatever a proxy puts in front.
        secure=not _is_local(request),
        httponly=True,
        samesite="strict",
    )
    return response


def _is_local(request: Request) -> bool:
    """Whether the page was opened on loopback, where Safari would drop a Secure cookie. Elsewhere it has HTTPS.

    `Origin` is asked first, since a proxy may change `Host`.
    """
    try:
        return is_loopback(urlsplit(request.headers.get("origin", "")).hostname or request.url.hostname or "")
    except ValueError:
        return False
