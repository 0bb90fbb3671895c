"""Against a server on loopback."""

import contextlib
import hashlib
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.commands import call
from trainsweep.data import download

CONTENT = bytes(range(256)) * 100


class Source(BaseHTTPRequestHandler):
    """Serves the file in the way that the path names."""

    def do_GET(self):
        if self.path == "/missing":
            return self.send_error(404)
        self.send_response(200)
        if self.path == "/login":
            self.send_header("Content-Length", "500")
        self.end_headers()
        bodies = {
            "/cut": CONTENT[:100],
            "/stall": CONTENT[:100],
            "/wrong": CONTENT[::-1],
            "/long": CONTENT * 2,
            "/login": b"x" * 500,
        }
        body = bodies.get(self.path, CONTENT)
        with contextlib.suppress(OSError):
            for place in range(0, len(body), 1000):
                self.wfile.write(body[place : place + 1000])
                time.sleep(0.04 * (self.path == "/slow"))
            time.sleep(self.path == "/stall")
        return None

    def log_message(self, *_):
        pass


@pytest.fixture
def fetch(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Source)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def run(*paths, timeout=30):
        urls = [f"http://127.0.0.1:{server.server_port}/{path}" for path in paths]
        wanted = download.Download(
            "set.tgz", len(CONTENT), hashlib.sha256(CONTENT).hexdigest(), urls
        )
        monkeypatch.setattr(download, "CIFAR10", wanted)
        return call("fetch", "cifar10", "--out", tmp_path, "--timeout", timeout)

    yield run
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("missing", "Not Found"),
        ("login", "after 500 bytes"),
        ("wrong", "checksum is wrong"),
        ("long", "checksum is wrong"),
        ("cut", "after 100 bytes"),
    ],
)
def test_a_bad_source_leaves_no_file_and_the_next_is_tried(fetch, tmp_path, source, cause):
    failed = fetch(source)
    assert (failed.returncode, list(tmp_path.iterdir())) == (1, [])
    assert cause in failed.stderr
    assert fetch(source, "good").stdout == f"{tmp_path / 'set.tgz'}\n"
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [CONTENT]


def test_a_file_that_is_already_whole_is_not_fetched_again(fetch, tmp_path):
    (tmp_path / "set.tgz").write_bytes(CONTENT)
    assert fetch("missing").returncode == 0


def test_a_slow_source_is_given_all_the_time_that_it_needs(fetch, tmp_path):
    assert fetch("slow", timeout=0.5).returncode == 0
    assert (tmp_path / "set.tgz").read_bytes() == CONTENT


def test_a_source_that_stalls_is_given_up(fetch, tmp_path):
    failed = fetch("stall", timeout=0.3)
    assert (failed.returncode, list(tmp_path.iterdir())) == (1, [])
    assert "timed out" in failed.stderr
