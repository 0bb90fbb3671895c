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
    def do_GET(self):
        if self.path == "/missing":
            return self.send_error(404)
        self.send_response(200)
        self.end_headers()
        bodies = {"/cut": CONTENT[:100], "/wrong": CONTENT[::-1], "/long": CONTENT * 2}
        with contextlib.suppress(OSError):
            for _ in range(20 * (self.path == "/slow")):
                self.wfile.write(b"x")
                time.sleep(0.05)
            self.wfile.write(bodies.get(self.path, CONTENT))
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
        ("cut", "stopped after 100"),
        ("wrong", "checksum is wrong"),
        ("long", "more than the file holds"),
        ("slow", "took over 0.3 s|timed out"),
    ],
)
def test_a_bad_source_leaves_no_file_and_the_next_is_tried(fetch, tmp_path, source, cause):
    failed = fetch(source, timeout=0.3 if source == "slow" else 30)
    assert (failed.returncode, list(tmp_path.iterdir())) == (1, [])
    assert any(words in failed.stderr for words in cause.split("|"))
    assert fetch(source, "good").stdout == f"{tmp_path / 'set.tgz'}\n"
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [CONTENT]


def test_a_file_that_is_already_whole_is_not_fetched_again(fetch, tmp_path):
    (tmp_path / "set.tgz").write_bytes(CONTENT)
    assert fetch("missing").returncode == 0
