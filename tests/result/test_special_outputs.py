"""An output that is a link or a pipe stays one."""

import os
from pathlib import Path

import pytest

from tests.support.commands import call
from tests.support.results import around, case, document, save
from trainsweep.errors import InputError
from trainsweep.result.files import remove_file, require_writable, write_text
from trainsweep.result.header import RunHeader
from trainsweep.result.saving import drop_earlier, open_journal, resume_journal, set_aside
from trainsweep.tuning.folder import keep_earlier


@pytest.fixture
def pipe(tmp_path):
    """A FIFO, and a function that gives what has been written to it."""
    os.mkfifo(path := tmp_path / "pipe")
    reader = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    yield path, lambda: os.read(reader, 65536).decode()
    os.close(reader)
    assert path.is_fifo()


@pytest.fixture
def link(tmp_path):
    (tmp_path / "store").mkdir()
    (tmp_path / "store/real").write_text("old")
    (path := tmp_path / "link").symlink_to("store/real")
    yield path
    assert path.is_symlink()


def test_a_link_is_written_through_even_if_its_target_is_gone(link):
    write_text(link, "new")
    assert link.resolve().read_text() == "new"
    remove_file(link)
    assert not link.exists()
    write_text(link, "newer")
    assert [file.read_text() for file in link.resolve().parent.iterdir()] == ["newer"]


def test_a_links_target_is_set_aside(link):
    set_aside(link)
    assert link.resolve().with_name("real.earlier").read_text() == "old"
    drop_earlier(link)
    assert not list(link.resolve().parent.iterdir())


def test_links_in_a_loop_are_refused(tmp_path):
    (loop := tmp_path / "loop").symlink_to("loop")
    for use in (require_writable, lambda path: write_text(path, "x")):
        with pytest.raises(InputError, match="cannot write it"):
            use(loop)
    assert loop.is_symlink()


def test_a_link_to_an_open_file_adds_to_it(tmp_path):
    with (tmp_path / "log").open("a") as log:
        print("before", file=log, flush=True)
        (link := tmp_path / "link").symlink_to(Path("/proc/self/fd", str(log.fileno())))
        remove_file(link)
        write_text(link, "report\n")
        print("after", file=log)
    assert (tmp_path / "log").read_text() == "before\nreport\nafter\n"


def test_junit_goes_to_a_pipe_or_through_a_link(tmp_path, pipe, link):
    file, (path, received) = save(tmp_path / "a.json", case(around(100))), pipe
    other = save(tmp_path / "b.json", case(around(100.1)))
    (tmp_path / "to-pipe").symlink_to(path)
    for out, read in ((path, received), (tmp_path / "to-pipe", received), (link, link.read_text)):
        assert call("gate", file, other, "--junit", out).returncode == 0
        assert "<testsuite" in read()


def test_a_run_refuses_a_pipe_as_it_needs_a_journal(tmp_path, pipe):
    header = RunHeader.from_document(document(case(around(100)))["trainsweep"])
    for use in (open_journal, resume_journal, lambda path, _: set_aside(path)):
        with pytest.raises(InputError, match="it is a pipe or a device"):
            use(pipe[0], header)
    assert list(tmp_path.iterdir()) == [pipe[0]]


def test_an_earlier_tuning_is_kept_and_its_links_and_pipes_stay(tmp_path, link):
    (result := tmp_path / "result.json").symlink_to(link.name)
    os.mkfifo(tmp_path / "best.toml")
    for _ in range(2):  # the second time, the link leads nowhere and there is nothing to keep
        keep_earlier(tmp_path)
    (earlier,) = tmp_path.glob("earlier-*")
    assert {file.name: file.read_text() for file in earlier.iterdir()} == {"result.json": "old"}
    assert (result.is_symlink(), result.exists()) == (True, False)
    assert (tmp_path / "best.toml").is_fifo()
