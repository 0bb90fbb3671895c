import json
from pathlib import Path

import pytest

from tests.support.results import around, case, document, result, save
from trainsweep import Settings
from trainsweep.errors import InputError
from trainsweep.result.files import replacing, strict_json
from trainsweep.result.header import RunHeader
from trainsweep.result.journal import Journal, Trial
from trainsweep.result.privacy import scrub
from trainsweep.result.read import read_result, result_files


def test_one_bad_trial_gives_the_case_its_status_and_keeps_the_others():
    found = result(
        case(around(100)), case([50, "timeout"], {"tf32": True}), case([], {"amp": "bf16"})
    )
    assert [(c.status, c.seconds, len(c.trials)) for c in found.cases] == [
        ("ok", 0.01, 3),
        ("timeout", None, 1),
        ("not_run", None, 0),
    ]
    assert found.partial


def test_readings_are_combined_as_each_deserves():
    readings = {
        "cpu_cores": [1, 9, 2],
        "compile_seconds": [30, 2, 2],
        "other_gpu_processes": [0, 0, 1],
    }
    (found,) = result(case(around(100), gpu_utilization=None, **readings)).cases
    assert [found.number(name) for name in (*readings, "gpu_utilization")] == [2, 30, 1, None]


def test_a_trial_is_on_disk_at_once_and_a_torn_last_line_is_dropped(tmp_path):
    journal = Journal.create(tmp_path / "r.journal", RunHeader(label="", scenario={}, machine={}))
    trial = Trial(case="a", number=0, status="ok", seconds_per_sample=0.5)
    journal.append(trial)
    assert Journal.parse(journal.path, journal.path.read_text() + '{"case": "a", "nu').trials == [
        trial
    ]


def test_a_failed_write_leaves_the_earlier_file(tmp_path):
    def write_half():
        with replacing(tmp_path / "r.json") as draft:
            draft.write_text("ha")
            raise OSError(28, "No space left on device")

    (tmp_path / "r.json").write_text("earlier")
    with pytest.raises(InputError, match="No space left"):
        write_half()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_nan_is_written_as_null():
    assert strict_json({"a": [float("nan"), float("inf"), 1.0]}) == '{"a": [null, null, 1.0]}'


GOOD = json.dumps(document(case(around(100))))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "it is empty"),
        (GOOD[:400], "it is truncated"),
        ("hello", "it is not JSON"),
        ("[1]", "not a valid result"),
        ('{"benchmarks": 3}', "not a valid result"),
        (GOOD.replace('"format": 1', '"format": 2'), "format 2.*Upgrade"),
        (GOOD.replace('"median": 0.01', '"median": -1'), "has the time -1"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, text, cause):
    (tmp_path / "r.json").write_text(text)
    with pytest.raises(InputError, match=f"r.json: .*{cause}"):
        read_result(tmp_path / "r.json")


def test_a_byte_order_mark_is_read_and_another_encoding_gets_its_remedy(tmp_path):
    path = save(tmp_path / "r.json", case(around(100)))
    clean, text = read_result(path), path.read_text()
    path.write_text(text, encoding="utf-8-sig")
    assert read_result(path) == clean
    path.write_text(text, encoding="utf-16")
    with pytest.raises(InputError, match="Save the file as UTF-8"):
        read_result(path)


@pytest.mark.parametrize(
    ("text", "scrubbed"),
    [
        ("No such file: '/srv/ann lee/data/x.jpg'", "No such file: 'x.jpg'"),
        ("cannot open file:///srv/ann/x.jpg: gone", "cannot open x.jpg: gone"),
        ("'file://nas/ann%20lee/x.jpg' or sqlite:////srv/ann/y.db", "'x.jpg' or y.db"),
        ("cannot open /srv/Ann Lee/My Data (old) 2/x.jpg now", "cannot open x.jpg now"),
        (r"/srv/ann\ lee/O'Neil, J/x.jpg", "x.jpg"),
        ("copy /srv/ann/a to /srv/bob/b", "copy a to b"),
        ("/srv/ann/x.jpg is gone and/or 3/4 broken", "x.jpg is gone and/or 3/4 broken"),
        ("/srv/ann/data holds 3/4 of it", "data holds 3/4 of it"),
        ("path:/srv/ann/a:/opt/ann/b -I/srv/ann/c", "path:a:b -Ic"),
        ("rank 0 /srv/ann/x", "rank 0 x"),
        (f"{Path.home()}/client/x.jpg, ~ann/client/y.jpg", "x.jpg, y.jpg"),
        (r"C:\Users\Ann Lee\x.jpg and /dev/shm/ann/y", "x.jpg and y"),
        ("https://ann:secret@example.org/a, a / b, 9 MB/s", "https://example.org/a, a / b, 9 MB/s"),
        ("at /srv/ann/net.py:12, 3/4 done", "at net.py:12, 3/4 done"),
        (
            "Enlarge /dev/shm, see https://example.org/a/b",
            "Enlarge /dev/shm, see https://example.org/a/b",
        ),
    ],
)
def test_reasons_lose_their_absolute_paths(text, scrubbed):
    assert scrub(text) == scrubbed


def test_seeds_that_never_reach_the_target_count_against_a_case():
    found = result(
        case(around(100), seconds_to_target=[1, None, 5]),
        case(around(100), {"tf32": True}, seconds_to_target=[1, None, None]),
    )
    assert [c.number("seconds_to_target") for c in found.cases] == [5, None]


@pytest.mark.parametrize(("read", "megabytes"), [(read_result, 200), (Settings.load, 1)])
def test_a_file_over_the_limit_is_refused(tmp_path, read, megabytes):
    with (tmp_path / "large").open("wb") as sparse:
        sparse.truncate((megabytes + 1) * 10**6)
    with pytest.raises(InputError, match=f"past the limit of {megabytes} MB"):
        read(tmp_path / "large")


def test_a_scenario_nested_too_deeply_is_refused(tmp_path):
    (tmp_path / "s.toml").write_text("grid = " + "[" * 50_000)
    with pytest.raises(InputError, match=r"nested|recurs"):
        Settings.load(tmp_path / "s.toml")


def test_a_folder_with_only_a_journal_names_it(tmp_path):
    (tmp_path / "run.json.journal").touch()
    with pytest.raises(InputError, match=r"unfinished run, name .*run\.json\.journal"):
        result_files([tmp_path])
