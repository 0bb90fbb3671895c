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
    """Serves the file in the way that the path names. Only `/ranges` and `/flaky` send parts."""

    def do_GET(self):
        self.server.asked.append(self.headers["Range"])
        if self.path == "/missing":
            return self.send_error(404)
        in_parts = self.path in ("/ranges", "/flaky") and self.headers["Range"]
        start = int(in_parts[6:-1]) if in_parts else 0
        self.send_response(206 if start else 200)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(CONTENT) - 1}/{len(CONTENT)}")
        if self.path == "/login":
            self.send_header("Content-Length", "500")
        self.end_headers()
        bodies = {
            "/cut": CONTENT[:100],
            "/stall": CONTENT[:100],
            "/flaky": CONTENT[start : start + 10_000],
            "/wrong": CONTENT[::-1],
            "/long": CONTENT * 2,
            "/login": b"x" * 500,
        }
        body = bodies.get(self.path, CONTENT[start:])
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

    run.asked = server.asked = []
    yield run
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("missing", "Not Found"),
        ("login", "its file has 500 bytes"),
        ("wrong", "checksum is wrong"),
        ("long", "more than the file holds"),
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
    assert (fetch("slow", timeout=0.5).returncode, fetch.asked) == (0, [None])
    assert (tmp_path / "set.tgz").read_bytes() == CONTENT


@pytest.mark.parametrize(
    ("source", "cause"), [("cut", "stopped after 100"), ("stall", "sent nothing for 0.3 s")]
)
@pytest.mark.parametrize("later", ["ranges", "whole"])
def test_a_partial_download_is_kept_and_continued(fetch, tmp_path, source, cause, later):
    failed = fetch(source, "login", timeout=0.3)
    assert (failed.returncode, cause in failed.stderr) == (1, True)
    assert {p.name: p.read_bytes() for p in tmp_path.iterdir()} == {"set.tgz.part": CONTENT[:100]}
    assert (fetch(later).returncode, fetch.asked[-1]) == (0, "bytes=100-")
    assert {p.name: p.read_bytes() for p in tmp_path.iterdir()} == {"set.tgz": CONTENT}


def test_a_dropped_connection_is_taken_up_where_it_ended(fetch):
    assert (fetch("flaky").returncode, fetch.asked) == (0, [None, "bytes=10000-", "bytes=20000-"])


@pytest.mark.parametrize("stale", [b"junk", CONTENT[::-1], CONTENT * 2], ids=range(3))
def test_a_partial_file_that_is_wrong_is_fetched_afresh(fetch, tmp_path, stale):
    (tmp_path / "set.tgz.part").write_bytes(stale)
    assert fetch("ranges").returncode == 0
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [CONTENT]
