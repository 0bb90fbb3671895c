"""Seeded properties of the readers: any input gives an answer or an input error.

Each test damages good files at random. For a longer search, set TRAINSWEEP_TEST_ROUNDS.
"""

import json
import os
import random
from collections import Counter

import pytest

from tests.support.results import around, case, document, on_gpu
from trainsweep.analysis.csv_history import read_csv_series
from trainsweep.analysis.gate import Rules, gate
from trainsweep.analysis.history import analyse
from trainsweep.analysis.pooling import columns
from trainsweep.analysis.table import long_table
from trainsweep.errors import InputError
from trainsweep.plan.cases import expand
from trainsweep.plan.scenario import read_scenario
from trainsweep.plan.workloads import WorkloadFacts
from trainsweep.report.comparison import comparison_blocks
from trainsweep.report.gate import gate_blocks, junit
from trainsweep.report.history import history_blocks
from trainsweep.result.merging import merge
from trainsweep.result.read import parse_result, read_document
from trainsweep.result.series import series_of

ROUNDS = int(os.environ.get("TRAINSWEEP_TEST_ROUNDS", "150"))
VALUES = [
    *(None, True, 0, -1, 3, 0.5, 1e308, 1e-320, 10**400, float("nan"), float("inf")),
    *("", "x", "max", "\ud800", "0001-01-01T00:00:00+23:00", "~nobody/x.py", "x" * 300 + ".py"),
    *([], [None], ["x"], [[1]], [1, "x"], {}, {"x": 1}, {"x": {"y": []}}),
]
PIECES = [
    *(bytes([byte]) for byte in b"\0\xff\x81\n\r\t\"',;#.-/:[]{}=\\ 09e"),
    *(b"\xff\xfe", b"\xc2\xa0", b"9" * 5000, b"e999", b"nan", b"value", b"date", b"+99:99", b"Mar"),
]
SCENARIO = {
    "workload": ["small_cnn"],
    "repeats": 2,
    "min_time": 0.5,
    "data": "set",
    "baseline": {"batch_size": 8, "args": {"width": 2}},
    "grid": [{"amp": ["off", "bf16"], "workload": "small_cnn"}, {"num_workers": [0, 2]}],
    "gate": {"threshold": "5%", "cases": {"*amp*": {"cpu_threshold": "9%"}}},
}
FOREIGN = {
    "machine_info": {"cpu": {"brand_raw": "Test CPU", "count": 2}, "system": "Linux"},
    "commit_info": {"id": "abc", "dirty": False},
    "datetime": "2026-01-01T00:00:00",
    "benchmarks": [
        {"name": name, "params": {"n": 1}, "stats": {"median": 2, "q1": 1, "q3": 3}}
        for name in "ab"
    ],
}


def with_wrong_value(rng, original):
    """A copy of a document with one value replaced or removed."""
    copy = json.loads(json.dumps(original))
    places, pending = [], [copy]
    for parent in pending:
        for key in parent if isinstance(parent, dict) else range(len(parent)):
            places.append((parent, key))
            pending += [parent[key]] if isinstance(parent[key], dict | list) else []
    parent, key = rng.choice(places)
    if rng.random() < 0.1:
        del parent[key]
    else:
        parent[key] = rng.choice(VALUES)
    return copy


def with_wrong_bytes(rng, text):
    raw = bytearray(text.encode())
    for _ in range(rng.randint(1, 3)):
        place = rng.randrange(len(raw) + 1)
        raw[place : place + rng.choice([0, 0, 1, 5, 50])] = rng.choice(PIECES)
    return raw


def as_toml(value):
    if isinstance(value, dict):
        return f"{{{', '.join(f'{json.dumps(k)} = {as_toml(v)}' for k, v in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(as_toml, value))}]"
    return repr(value) if isinstance(value, float) else json.dumps(value)


def check_rounds(file, damage, use):
    """Use many damaged files. Both outcomes must occur, or the damage proves nothing."""
    outcomes = Counter()
    for seed in range(ROUNDS):
        file.write_bytes(damage(random.Random(seed)))
        try:
            use(file)
            outcomes["answer"] += 1
        except InputError:
            outcomes["refusal"] += 1
        except Exception as error:
            error.add_note(f"With seed {seed}. The input is in {file}.")
            raise
    assert min(outcomes["answer"], outcomes["refusal"]) > ROUNDS / 50


def damaged_json(good):
    def damage(rng):
        if rng.random() < 0.2:
            return with_wrong_bytes(rng, json.dumps(good))
        return json.dumps(with_wrong_value(rng, good)).encode()

    return damage


def measured(**header):
    cases = on_gpu(100, {}, 30, 0.4, 2), case(around(150), {"tf32": True}, cpu_cores=[1, 2, 3])
    return document(*cases, case("failed", {"amp": "bf16"}), **header)


@pytest.mark.parametrize("kind", ["own", "foreign"])
def test_results(tmp_path, kind):
    good = measured(run_id="a") if kind == "own" else FOREIGN
    earlier = measured(run_id="b") if kind == "own" else FOREIGN | {"datetime": "2025-01-01"}
    other = parse_result(earlier, "other.json")

    def use(file):
        result = read_document(file)[1]
        long_table([result], {})
        comparison_blocks(columns([result]), {}, narrow=True)
        comparison_blocks(columns([result, other]), {}, narrow=True)
        history_blocks([analyse(one, 0.05) for one in series_of([result, other])], 0.05)
        verdicts = gate([other], [result], Rules())
        gate_blocks(verdicts, strict=False)
        junit(verdicts, strict=False)

    check_rounds(tmp_path / "r.json", damaged_json(good), use)


def test_shards(tmp_path):
    cells = [{}, {"tf32": True}]
    parts = [document(case(around(100), cell), run_id="a") for cell in cells]
    planned = [
        {"name": entry["name"], "params": entry["params"], "cell": cell}
        for part, cell in zip(parts, cells, strict=True)
        for entry in part["benchmarks"]
    ]
    for index, part in enumerate(parts, 1):
        part["trainsweep"]["shard"] = {"index": index, "count": 2, "cases": planned}

    def use(file):
        for whole in merge({"1.json": read_document(file)[0], "2.json": parts[1]}):
            parse_result(whole, "whole.json")

    check_rounds(tmp_path / "1.json", damaged_json(parts[0]), use)


@pytest.mark.parametrize(
    "date", ["2026-03-{:02}T10:00:00+01:00", "{}/3/26", "{} Mar 2026 9:00 +0100"]
)
def test_histories(tmp_path, date):
    rows = [f"#{day},{date.format(day)},a,{100 + day % 2 - 20 * (day > 5)}" for day in range(1, 11)]
    good = "\n".join(["commit,date,case,value", *rows])

    def use(file):
        history_blocks([analyse(one, 0.05) for one in read_csv_series(file)], 0.05)

    check_rounds(tmp_path / "h.csv", lambda rng: with_wrong_bytes(rng, good), use)


def test_scenarios(tmp_path):
    def damage(rng):
        whole = rng.random() < 0.3
        table = SCENARIO if whole else with_wrong_value(rng, SCENARIO)
        text = "\n".join(f"{key} = {as_toml(value)}" for key, value in table.items())
        return with_wrong_bytes(rng, text) if whole else text.encode()

    def use(file):
        expand(read_scenario(file), {"small_cnn": WorkloadFacts({}, {"width": 1}, {})})

    check_rounds(tmp_path / "s.toml", damage, use)
