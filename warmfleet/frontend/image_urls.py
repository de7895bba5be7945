"""Downloads the images of a prompt, from the hosts that the operator has listed.

A URL comes from a caller, and a gateway can reach hosts that its callers cannot. So only HTTP
is spoken, and each redirect must lead to a listed host too.
"""

import asyncio
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor

import aiohttp
from yarl import URL

from warmfleet.core.errors import InvalidRequestError
from warmfleet.models.image_files import check_file_size

# These two are for all the URLs of one prompt together.
FETCH_TIMEOUT_S = 15.0
MAX_FETCHED_BYTES = 64 * 2**20
MAX_REDIRECTS = 5

_REDIRECTS = (301, 302, 303, 307, 308)
_CONNECTIONS = 4


def fetch_files(fields: Mapping[str, str], hosts: Collection[str]) -> dict[str, bytes]:
    """Downloads each URL, given with the field that names it, and returns the files by URL."""
    # No host is contacted for a prompt that would be refused for another of its URLs.
    urls = {text: _allowed(field, text, hosts) for text, field in fields.items()}
    downloads = _Downloads(hosts)
    # The caller's thread may be running an event loop already, as in a notebook.
    with ThreadPoolExecutor(1, "warmfleet-fetch") as thread:
        work = downloads.fetch_all([(fields[text], url) for text, url in urls.items()])
        files = thread.submit(asyncio.run, work).result()
    return dict(zip(urls, files, strict=True))


def _allowed(field: str, text: str, hosts: Collection[str], base: URL | None = None) -> URL:
    """Parses a URL, or a redirect from `base`, and refuses it unless it may be fetched.

    What is checked is the very object that the client then gets, so no second parser can find
    another host in the text.
    """
    subject = "its URL" if base is None else "the URL that it redirects to"
    try:
        url = URL(text) if base is None else base.join(URL(text))
        names = {url.host, url.raw_host}
    except ValueError:
        raise InvalidRequestError(field, f"{subject} is not valid.") from None
    if url.scheme not in ("http", "https") or not url.host:
        raise InvalidRequestError(field, f"{subject} must begin with data:, https:// or http://.")
    if names.isdisjoint(hosts):
        problem = (
            f"{subject} is on {url.host[:200]!r}, which --allowed-media-domains does not list; "
            "send the image as a data URL."
        )
        raise InvalidRequestError(field, problem)
    return url


class _Downloads:
    """Fetches the images of one prompt, within their common bounds."""

    def __init__(self, hosts: Collection[str]) -> None:
        self._hosts = hosts
        self._num_bytes = 0

    async def fetch_all(self, wanted: list[tuple[str, URL]]) -> list[bytes]:
        """Returns the file of each field's URL, or raises the first error."""
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=_CONNECTIONS),
            cookie_jar=aiohttp.DummyCookieJar(),
            # An image is compressed already, and a few bytes of gzip can unfold to gigabytes.
            headers={"Accept-Encoding": "identity"},
            auto_decompress=False,
        ) as session:
            return await asyncio.gather(*(self._fetch(session, *each) for each in wanted))

    async def _fetch(self, session: aiohttp.ClientSession, field: str, url: URL) -> bytes:
        try:
            async with asyncio.timeout(FETCH_TIMEOUT_S):
                for _ in range(MAX_REDIRECTS + 1):
                    async with session.get(url, allow_redirects=False) as response:
                        if response.status not in _REDIRECTS:
                            return await self._read(field, response)
                        url = _allowed(
                            field, response.headers.get("Location", ""), self._hosts, url
                        )
            problem = f"it redirects more than {MAX_REDIRECTS} times"
        except TimeoutError:
            problem = f"it took more than {FETCH_TIMEOUT_S:g} s"
        except (aiohttp.ClientError, UnicodeError) as error:
            # The error's own text may quote what the server sent.
            problem = f"the connection failed ({type(error).__name__})"
        raise _not_fetched(field, problem)

    async def _read(self, field: str, response: aiohttp.ClientResponse) -> bytes:
        if response.status != 200:
            raise _not_fetched(field, f"its server answered {response.status}")
        check_file_size(field, response.content_length or 0)
        file = bytearray()
        async for piece in response.content.iter_any():
            file += piece
            self._num_bytes += len(piece)
            check_file_size(field, len(file))
            if self._num_bytes > MAX_FETCHED_BYTES:
                raise _not_fetched(field, f"a prompt may fetch at most {MAX_FETCHED_BYTES} bytes")
        return bytes(file)


def _not_fetched(field: str, problem: str) -> InvalidRequestError:
    return InvalidRequestError(field, f"the image cannot be fetched: {problem}.")
