"""Hold `make bench` on a CPU to its targets. Run on an idle machine. Exits 1 on a miss.

    python scripts/check_bench.py plain GAINS.json   each case beside the plain loop, in turn
    python scripts/check_bench.py runs GAINS.json    whole runs, against the gains that it found

Put `taskset -c 0` before both for one core.
"""

import argparse
import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

from trainsweep.analysis.ranking import rank
from trainsweep.result.read import read_results
from trainsweep.run.request import Request
from trainsweep.run.runner import Runner

ROOT = Path(__file__).resolve().parents[1]
_HELD = "batch_size=64,transform_on=device,data_on=device"
TWINS = {  # the plain loop's name for each case
    "small_cnn[batch_size=64,num_workers=4]": "tutorial",
    f"small_cnn[{_HELD},channels_last,fused_optimizer]": "in-memory-tuned",
    f"small_cnn[{_HELD},fused_optimizer]": "in-memory-fused",
    "small_cnn[batch_size=256]": "large-batch",
    "small_cnn[batch_size=64,accumulation_steps=4]": "accumulation",
    f"small_cnn[{_HELD}]": "in-memory",
    "small_cnn[batch_size=64]": "no-workers",
    "small_cnn[batch_size=64,num_workers=2]": "two-workers",
    f"small_cnn[{_HELD},amp=bf16,channels_last,fused_optimizer]": "in-memory-bf16",
}
MOST_SECONDS, LEAST_TRIALS, LEAST_TIMED_SHARE, SURE_GAIN = 300, 5, 0.5, 1.4


def plain_rate(name: str, samples: int) -> float:
    """The rate of one whole epoch, after a short one."""
    import plain_loop

    plain_loop.CASES[name](plain_loop.Images(samples // 8))()
    return plain_loop.timed(plain_loop.CASES[name](plain_loop.Images(samples)))[0]


def plain(file: Path, rounds: int, samples: int, bf16: bool) -> bool:
    import torch._dynamo  # noqa: F401 - or the first optimizer of each would

    import plain_loop  # noqa: F401 - once, for all the forks

    warnings.filterwarnings("ignore", "This DataLoader will create")
    twins = {case: name for case, name in TWINS.items() if bf16 or "bf16" not in name}
    rates, ratios = defaultdict(list), defaultdict(list)
    with Runner(Request(scenario="cpu", device="cpu")) as runner:
        cases = {case.id: case for case in runner.plan.cases}
        for number in range(1, rounds + 1):
            for case, name in twins.items():
                with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                    rates[case].append(pool.submit(plain_rate, name, samples).result())
                trial = runner.trial(cases[case], number)
                assert trial.seconds_per_sample, trial.reason
                ratios[case].append(1 / trial.seconds_per_sample / rates[case][-1])
    baseline, gains = next(iter(rates.values())), {}
    for case, name in twins.items():
        gains[case] = median(a / b for a, b in zip(rates[case], baseline, strict=True))
        own = ratios[case]
        print(
            f"{name:16} {median(rates[case]):6,.0f} samples/s, gain {gains[case]:.2f};"
            f" trial / plain {median(own):.3f} ({min(own):.2f} to {max(own):.2f})"
        )
    file.write_text(json.dumps(gains, indent=1))
    pairs = [ratio for own in ratios.values() for ratio in own]
    met = 0.95 <= median(pairs) <= 1.05
    print(f"Trial / plain loop, {len(pairs)} pairs: {median(pairs):.3f}: {_verdict(met)}")
    return met


def one_run(gains: dict[str, float], data: str | None, out: Path) -> bool:
    began = time.monotonic()
    variables = [f"PYTHON={sys.executable}", f"DATA={data or ''}", f"ARGS=--out '{out}'"]
    with out.with_suffix(".log").open("w") as log:
        subprocess.run(["make", "bench", *variables], cwd=ROOT, stdout=log, stderr=log, check=True)
    seconds = time.monotonic() - began
    (ranking,) = rank(read_results([out])[0])
    shown = {row.case.id for row in ranking.rows if row.differs and row.speedup.value > 1}  # type: ignore[union-attr]
    sure = [case for case, gain in gains.items() if gain >= SURE_GAIN]
    missed = [case for case in sure if case not in shown]
    fewest = min(len(row.case.trials) for row in ranking.rows)
    share = sum(row.case.number("timed_seconds") or 0 for row in ranking.rows) / seconds
    met = seconds < MOST_SECONDS and fewest >= LEAST_TRIALS and share >= LEAST_TIMED_SHARE
    print(
        f"{seconds:.0f} s, {share:.0%} timed, {len(ranking.rows)} cases with {fewest} trials or"
        f" more, {len(sure) - len(missed)} of {len(sure)} gains shown:",
        _verdict(met and not missed),
        *missed,
        flush=True,
    )
    return met and not missed


def _verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=("plain", "runs"))
    parser.add_argument("gains", type=Path)
    parser.add_argument("--count", type=int, default=5, help="of rounds or runs")
    parser.add_argument("--samples", type=int, default=3072, help="plain: in an epoch")
    parser.add_argument("--bf16", action="store_true", help="plain: for a CPU that has it")
    parser.add_argument("--data", help="runs: the real images")
    parser.add_argument("--keep", type=Path, help="runs: a folder for the results")
    options = parser.parse_args()
    if options.check == "plain":
        sys.exit(not plain(options.gains, options.count, options.samples, options.bf16))
    gains = json.loads(options.gains.read_text())
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        runs = [one_run(gains, options.data, folder / f"{n}.json") for n in range(options.count)]
    sys.exit(not all(runs))


if __name__ == "__main__":
    main()
