"""Serves the console's page, its scripts and its data.

The data is under `Admin`'s rule. The page and its scripts are the same for everybody, and a browser
cannot send a key for them, so the page asks for the key and sends it with each call for data.
"""

import asyncio
import base64
import functools
import gzip
import hashlib
import re
from dataclasses import dataclass
from importlib import metadata, resources
from pathlib import Path

import orjson
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from warmfleet.core.errors import AuthenticationError, InvalidRequestError
from warmfleet.gateway.access import Keyring
from warmfleet.gateway.catalog import Catalog
from warmfleet.gateway.console.overview import read_overview
from warmfleet.wire.timeline import WINDOW_STEPS_S, RequestQuery

_LISTED_REQUESTS = 50
_PLOTLY = "plotly.min.js"
_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_PLOTLY_STYLE = re.compile(rb"\.textContent=`(\.maplibregl-[^`]*)`")
_HEADERS = {
    "content-security-policy": "default-src 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-store",
}


def console_routes(catalog: Catalog, keyring: Keyring) -> list[Route]:
    """Returns every route of the console."""
    console = _Console(catalog, keyring)
    endpoints = {
        "/console": console.page,
        "/console/api/overview": console.overview,
        "/console/api/requests": console.requests,
        "/console/{name}": _serve_asset,
    }
    return [Route(path, serve, include_in_schema=False) for path, serve in endpoints.items()]


class _Console:
    """Answers the routes that depend on the caller's key."""

    def __init__(self, catalog: Catalog, keyring: Keyring) -> None:
        self._catalog = catalog
        self._keyring = keyring

    async def page(self, request: Request) -> Response:
        """Returns the page. Without the key its status is 401, and a browser shows it anyway."""
        headers = _HEADERS | {"content-security-policy": await asyncio.to_thread(_page_policy)}
        response = Response(_own_files()["index.html"], headers=headers, media_type="text/html")
        try:
            self._check_key(request)
        except AuthenticationError:
            response.status_code = 401
            response.headers["www-authenticate"] = "Bearer"
        return response

    async def overview(self, request: Request) -> Response:
        """Returns all that the page shows of one model, but for its requests."""
        self._check_key(request)
        windows = [str(window_s) for window_s in WINDOW_STEPS_S]
        window_s = int(_choice(request, "window", windows))
        model = request.query_params.get("model", "")
        return _json(await read_overview(self._catalog, self._keyring.tenants, model, window_s))

    async def requests(self, request: Request) -> Response:
        """Returns one model's recent requests, with their timelines."""
        self._check_key(request)
        given = request.query_params
        query = RequestQuery(
            request_id=given.get("id", ""),
            tenant=given.get("tenant") or None,
            limit=_LISTED_REQUESTS,
            slowest=_choice(request, "order", ["newest", "slowest"]) == "slowest",
        )
        admin = self._catalog.fleet_of(given.get("model")).admin
        return _json({"requests": await admin.requests(query)})

    def _check_key(self, request: Request) -> None:
        self._keyring.check_admin(request.headers.get("authorization"))


def _choice(request: Request, name: str, choices: list[str]) -> str:
    """Returns a parameter of the query, whose default is the first of `choices`."""
    value = request.query_params.get(name, choices[0])
    if value not in choices:
        raise InvalidRequestError(name, f"must be one of {', '.join(choices)}.")
    return value


def _json(body: object) -> Response:
    return Response(orjson.dumps(body), headers=_HEADERS, media_type="application/json")


@dataclass(frozen=True, slots=True)
class _Asset:
    """Holds a file of the page, ready to be sent."""

    plain: bytes
    zipped: bytes
    etag: str


async def _serve_asset(request: Request) -> Response:
    name = request.path_params["name"]
    media_type = _MEDIA_TYPES.get(Path(name).suffix)
    if media_type is None or (name != _PLOTLY and name not in _own_files()):
        raise HTTPException(404)
    asset = await asyncio.to_thread(_load_asset, name)  # Plotly has megabytes to compress.
    # A browser keeps the file, but asks each time whether a new release has changed it.
    caching = {"cache-control": "no-cache", "etag": asset.etag, "vary": "accept-encoding"}
    headers = _HEADERS | caching
    if request.headers.get("if-none-match") == asset.etag:
        return Response(status_code=304, headers=headers)
    if "gzip" in request.headers.get("accept-encoding", ""):
        return Response(asset.zipped, 200, headers | {"content-encoding": "gzip"}, media_type)
    return Response(asset.plain, 200, headers, media_type)


@functools.cache
def _own_files() -> dict[str, bytes]:
    folder = resources.files("warmfleet.gateway.console") / "static"
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


@functools.cache
def _load_asset(name: str) -> _Asset:
    plain = _read_plotly() if name == _PLOTLY else _own_files()[name]
    etag = f'W/"{hashlib.sha256(plain).hexdigest()[:32]}"'
    return _Asset(plain, gzip.compress(plain, compresslevel=5), etag)


def _read_plotly() -> bytes:
    """Reads the library from its makers' Python package, which need not be imported for that."""
    path = metadata.distribution("plotly").locate_file(f"plotly/package_data/{_PLOTLY}")
    return Path(str(path)).read_bytes()


@functools.cache
def _page_policy() -> str:
    """Returns the page's Content Security Policy, which allows only the gateway's own files.

    Plotly adds two `<style>` elements: an empty one that it fills by script, and one for its maps.
    These two are allowed by their hashes, so that no other inline style is.
    """
    styles = [b"", *_PLOTLY_STYLE.findall(_read_plotly())]
    digests = (base64.b64encode(hashlib.sha256(style).digest()).decode() for style in styles)
    hashes = " ".join(f"'sha256-{digest}'" for digest in digests)
    return (
        f"default-src 'none'; script-src 'self'; style-src 'self' {hashes}; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
