"""Input that is too large to use is refused by name, before it takes the time or the memory."""

import gzip
import json
import os
import subprocess
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests.support.commands import call
from tests.support.results import around, case, document
from trainsweep.data import containers
from trainsweep.errors import InputError
from trainsweep.plan.scenario import read_scenario
from trainsweep.plan.scenario_file import read_overrides
from trainsweep.textfile import read_text

LONG = "9" * 5000


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"repeats = {LONG}", "beyond 64 bits"),
        (f"repeats = 0x{LONG}", "beyond 64 bits"),
        (f"[grid]\nargs.width = [{LONG[:400]}]", "beyond 64 bits"),
        (f'repeats = "{LONG}"', "must be a whole number"),
        ("a" + ".a" * 60_000 + " = 1", "line 2 has a key of over 32 parts"),
        ("[a" + " . 'b' . \"c\"" * 30_000 + "]", "line 2 has a key of over 32 parts"),
        ("grid = {a" + ".a" * 60_000 + " = 1}", "line 2 has a key of over 32 parts"),
    ],
    ids=range(7),
)
def test_a_scenario_with_an_endless_number_or_key(tmp_path, line, cause):
    (tmp_path / "s.toml").write_text(f'workload = "small_cnn"\n{line}')
    with pytest.raises(InputError, match=f"s.toml: .*{cause}") as refusal:
        read_scenario(tmp_path / "s.toml")
    assert len(str(refusal.value)) < 400


def test_an_endless_number_on_the_command_line():
    with pytest.raises(InputError, match=r"--set: .*beyond 64 bits"):
        read_overrides([f"batch_size={LONG}"])


@pytest.mark.parametrize(
    ("number", "cause"),
    [(LONG, "too long"), (LONG[:400], "too large"), ("1e999", "too large")],
    ids=range(3),
)
def test_a_result_with_an_endless_number(tmp_path, number, cause):
    text = json.dumps(document(case(around(100), cpu_cores=7654321)))
    (tmp_path / "r.json").write_text(text.replace("7654321", number))
    done = call("compare", tmp_path / "r.json")
    assert (done.returncode, "r.json" in done.stderr, cause in done.stderr) == (2, True, True)


def test_an_endless_pipe_is_refused_and_one_that_ends_is_read():
    def read(*command):
        with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
            return read_text(Path(f"/dev/fd/{writer.stdout.fileno()}"), limit_mb=1)

    assert read("echo", "all") == "all\n"
    with pytest.raises(InputError, match=r"/dev/fd/\d+: it goes on past the limit of 1 MB"):
        read("yes")


@pytest.mark.parametrize("name", ["data_batch_1.bin", "set.tar.gz"])
def test_a_pipe_is_no_data_set(tmp_path, name):
    def read():
        files, read_one = containers.open_container(tmp_path / name)
        return read_one(files[0])

    os.mkfifo(tmp_path / name)
    with pytest.raises(InputError, match=f"{name}: it is a pipe"):
        read()


@pytest.mark.parametrize("kind", [tarfile.REGTYPE, tarfile.XHDTYPE, tarfile.GNUTYPE_LONGNAME, b"Z"])
def test_a_tar_is_refused_by_what_its_header_promises(tmp_path, kind):
    header = tarfile.TarInfo("data_batch_1.bin")
    header.type, header.size = kind, 3 * 10**9
    (tmp_path / "set.tgz").write_bytes(gzip.compress(header.tobuf(tarfile.USTAR_FORMAT)))
    with pytest.raises(InputError, match=r"set\.tgz: it expands to over 200 MB"):
        containers.open_container(tmp_path / "set.tgz")


@pytest.mark.parametrize(("count", "size"), [(1, 10**6), (30, 30_000), (100, 0)])
def test_a_zip_is_limited_by_its_own_size(tmp_path, monkeypatch, count, size):
    monkeypatch.setattr(containers, "_ALWAYS_UNPACKED_BYTES", 0)
    with zipfile.ZipFile(tmp_path / "set.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for number in range(count):
            archive.writestr(str(number), bytes(size))
    with pytest.raises(InputError, match=r"set\.zip: it expands to over"):
        containers.open_container(tmp_path / "set.zip")


def test_a_name_too_long_for_the_system_is_an_input_error():
    done = call("compare", "x" * 300)
    assert (done.returncode, "too long" in done.stderr) == (2, True)
