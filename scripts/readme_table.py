"""Remake the README's table from a result. Copy this to ask a question of your own."""

import re
import sys
from pathlib import Path
from typing import Any

import pandas as pd

import trainsweep

ROOT = Path(__file__).resolve().parents[1]
KINDS = {"speed": "speed only", "precision": "precision", "learning": "what is learned"}
LOADER = ["num_workers", "prefetch_factor", "pin_memory", "persistent_workers"]


def measured() -> pd.DataFrame:
    """The measured cases, fastest first. `words` says what each changes against the baseline."""
    file = sys.argv[1] if len(sys.argv) > 1 else ROOT / "results" / "reference" / "cpu.json"
    table = trainsweep.load(file).query("status == 'ok'").sort_values("speedup", ascending=False)
    columns = list(table.columns)
    settings = columns[columns.index("workload") + 1 : columns.index("status")]
    baseline = table.query("speedup == 1").iloc[0]

    def words(row: "pd.Series[Any]") -> str:
        if row.case == baseline.case:
            return "baseline: " + str(row.case).partition("[")[2].removesuffix("]").replace(
                ",", ", "
            )
        idle = LOADER if row.data_on == "device" else []  # there is no loader then
        changed = [key for key in settings if row[key] != baseline[key] and key not in idle]
        return ", ".join(key if row[key] is True else f"{key}={row[key]}" for key in changed)

    return table.assign(words=table.apply(words, axis=1))


def markdown(table: pd.DataFrame) -> str:
    unit = table.unit.iloc[0].capitalize()
    lines = [
        f"| Change from the baseline | {unit}s/s (95% interval) | Speed-up | Affects |",
        "| --- | ---: | ---: | --- |",
    ]
    for row in table.to_dict("records"):
        rate, low, high = (row[f"samples_per_second{end}"] for end in ("", "_low", "_high"))
        gain = f"{row['speedup']:.2f}×"
        if row["speedup_low"] <= 1 <= row["speedup_high"]:
            gain = "~" if max(row["speedup_high"], 1 / row["speedup_low"]) <= 1.1 else f"{gain}?"
        kind = "" if row["words"].startswith("baseline") else KINDS[row["changes"]]
        lines.append(f"| {row['words']} | {rate:,.0f} ({low:,.0f}–{high:,.0f}) | {gain} | {kind} |")
    return "\n".join(lines)


if __name__ == "__main__":
    readme, new = ROOT / "README.md", markdown(measured())
    text = readme.read_text(encoding="utf-8")
    between = r"(?<=<!-- table -->\n).*(?=<!-- end -->)"
    readme.write_text(re.sub(between, lambda _: f"{new}\n", text, flags=re.S), encoding="utf-8")
    print(new)
