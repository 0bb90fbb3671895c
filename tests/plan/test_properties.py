"""Seeded properties of grids, ids and the result's round trip."""

import itertools
import json
import random

import pytest

from tests.support.results import case, document
from trainsweep.plan.cases import Case, expand
from trainsweep.plan.scenario import read_scenario
from trainsweep.plan.settings import DEFAULTS, effective, from_flat, to_flat
from trainsweep.plan.workloads import WorkloadFacts, WorkloadRef
from trainsweep.result.files import strict_json
from trainsweep.result.read import parse_result

VALUES = {key: [False, True] for key, default in DEFAULTS.items() if default is False} | {
    "batch_size": [1, 8, "max"],
    "accumulation_steps": [1, 3],
    "num_workers": [0, 2],
    "prefetch_factor": [2, 5],
    "transform_on": ["cpu", "device"],
    "data_on": ["cpu", "device"],
    "amp": ["off", "fp16", "bf16"],
    "parallel": ["none", "dp", "ddp"],
    "devices": ["all", 2],
    "args.a": [2, 2.5, "2", "x,args.b=y", 'é "]', True],
    "args.b": ["y", ""],
}


def some_grid(rng, axes=4):
    return {
        key: rng.sample(VALUES[key], rng.randint(1, 2)) for key in rng.sample(list(VALUES), axes)
    }


def some_settings(rng):
    return effective(from_flat({key: values[0] for key, values in some_grid(rng, 8).items()}))


@pytest.mark.parametrize("seed", range(20))
def test_a_scenario_has_each_distinct_cell_once_after_its_baseline(tmp_path, seed):
    rng = random.Random(seed)
    grids, baseline = (
        [some_grid(rng) for _ in range(3)],
        {k: v[0] for k, v in some_grid(rng).items()},
    )
    tables = [("[baseline]", baseline), *(("[[grid]]", grid) for grid in grids)]
    lines = [
        line
        for head, table in tables
        for line in (head, *(f"{k} = {json.dumps(v)}" for k, v in table.items()))
    ]
    (tmp_path / "s.toml").write_text("\n".join(['workload = "small_cnn"', *lines]))
    cases = expand(read_scenario(tmp_path / "s.toml"), {"small_cnn": WorkloadFacts({}, {}, {})})
    cells = [
        {},
        *(dict(zip(g, row, strict=True)) for g in grids for row in itertools.product(*g.values())),
    ]
    wanted = dict.fromkeys(repr(effective(from_flat(baseline | cell))) for cell in cells)
    found = [repr(one.settings) for one in cases]
    assert (found[0], sorted(found)) == (next(iter(wanted)), sorted(wanted))


def test_ids_are_equal_exactly_where_the_training_is():
    rng = random.Random(0)
    settings = [some_settings(rng) for _ in range(3000)]
    assert all(effective(one) == one for one in settings)
    pairs = {(Case(WorkloadRef("w.py"), one).id, repr(one)) for one in settings}
    assert len(pairs) == len(dict(pairs)) == len({text for _, text in pairs})


@pytest.mark.parametrize("seed", range(20))
def test_a_result_reads_back_as_it_was_written(seed):
    rng = random.Random(seed)
    cells = list({repr(s): to_flat(s) for s in (some_settings(rng) for _ in range(8))}.values())
    rates = [rng.choice(["failed", [10 ** rng.uniform(-3, 7) for _ in range(3)]]) for _ in cells]
    cores = [rng.choice([None, float("nan"), rng.random()]) for _ in cells]
    written = document(
        *(case(r, c, cpu_cores=n) for r, c, n in zip(rates, cells, cores, strict=True))
    )
    found = parse_result(json.loads(strict_json(written), parse_constant=pytest.fail), "").cases
    assert [one.settings for one in found] == cells
    assert [one.trials for one in found] == [
        () if r == "failed" else tuple(1 / x for x in r) for r in rates
    ]
    assert [one.number("cpu_cores") for one in found] == [n if n == n else None for n in cores]
