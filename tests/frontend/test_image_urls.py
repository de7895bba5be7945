"""Images by URL, from servers of the test's own on loopback."""

import contextlib
import gzip
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

import pytest

from warmfleet.core.errors import InvalidRequestError
from warmfleet.frontend import image_urls
from warmfleet.models import image_files

FILE = b"The bytes of an image."
LISTED = "127.0.0.1"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        _, route, *rest = self.path.split("/", 2)
        with contextlib.suppress(ConnectionError):
            getattr(self, route)(*rest)

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def file(self, number=""):
        self.reply(200, FILE + number.encode())

    def to(self, target):
        self.reply(302, Location=unquote(target))

    def loop(self):
        self.reply(307, Location="/loop")

    def missing(self):
        self.reply(404, b"A secret page.")

    def packed(self):
        self.reply(200, gzip.compress(bytes(2**22)), Content_Encoding="gzip")

    def announced(self):
        self.reply(200, Content_Length=str(2**40))

    def endless(self):
        self.reply(200)
        while True:
            self.wfile.write(bytes(2**16))

    def dripping(self):
        self.wfile.write(b"HTTP/1.0 200 OK\r\n")
        while not self.server.is_closed.wait(0.02):
            self.wfile.write(b"x")

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    """Is listed as 127.0.0.1. Under the name localhost, it is a host that is not."""
    with ThreadingHTTPServer((LISTED, 0), Handler) as server:
        server.paths, server.is_closed = [], threading.Event()
        server.url = f"http://{LISTED}:{server.server_port}"
        server.unlisted = f"localhost:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.005,)).start()
        yield server
        server.is_closed.set()
        server.shutdown()


def fetch(*urls, hosts=(LISTED,)):
    return list(image_urls.fetch_files(dict.fromkeys(urls, "image"), hosts).values())


async def test_a_listed_host_is_asked_also_through_redirects(server):
    urls = [f"{server.url}/file/1", f"{server.url}/to/{quote('/to/%2Ffile%2F2', safe='')}"]
    assert fetch(*urls) == [FILE + b"1", FILE + b"2"]


def test_nothing_is_fetched_unless_every_host_is_listed(server, tmp_path):
    (tmp_path / "file").write_bytes(FILE)
    with pytest.raises(InvalidRequestError, match="--allowed-media-domains"):
        fetch(f"{server.url}/file", hosts=())
    for url in (
        f"http://{server.unlisted}/file",
        f"http://{LISTED}@{server.unlisted}/file",
        f"http://{server.unlisted}/file#{LISTED}",
        f"file://{LISTED}{tmp_path}/file",
        str(tmp_path / "file"),
        "http://[",
    ):
        with pytest.raises(InvalidRequestError, match="its URL"):
            fetch(f"{server.url}/file", url)
    assert server.paths == []


@pytest.mark.parametrize("target", ["http://{}/file", "//{}/file", "ftp://{}/file"])
def test_a_redirect_to_a_host_that_is_not_listed_is_not_followed(server, target):
    with pytest.raises(InvalidRequestError, match="the URL that it redirects to"):
        fetch(f"{server.url}/to/{quote(target.format(server.unlisted), safe='')}")
    assert len(server.paths) == 1


@pytest.mark.parametrize(
    ("route", "problem"),
    [
        ("loop", "redirects more than 5 times"),
        ("missing", r"answered 404\.$"),
        ("announced", "at most 1048576 bytes"),
        ("endless", "at most 1048576 bytes"),
        ("dripping", "took more than 0.2 s"),
    ],
)
def test_a_download_is_bounded(server, monkeypatch, route, problem):
    monkeypatch.setattr(image_files, "MAX_IMAGE_BYTES", 2**20)
    if route == "dripping":
        monkeypatch.setattr(image_urls, "FETCH_TIMEOUT_S", 0.2)
    with pytest.raises(InvalidRequestError, match=problem):
        fetch(f"{server.url}/{route}")


def test_a_prompts_downloads_are_bounded_together_and_never_unpacked(server, monkeypatch):
    [packed] = fetch(f"{server.url}/packed")
    assert len(packed) < 2**16
    monkeypatch.setattr(image_urls, "MAX_FETCHED_BYTES", 2 * len(FILE))
    with pytest.raises(InvalidRequestError, match="a prompt may fetch at most"):
        fetch(*(f"{server.url}/file/{number}" for number in range(3)))
