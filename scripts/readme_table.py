"""Remake the README's table from a result. Copy this to ask a question of your own."""

import re
import sys
from pathlib import Path

import trainsweep

ROOT = Path(__file__).resolve().parents[1]
FILE = sys.argv[1] if len(sys.argv) > 1 else ROOT / "results" / "reference" / "cpu.json"

table = trainsweep.load(FILE).query("status == 'ok'").sort_values("speedup", ascending=False)
baseline = table.query("speedup == 1").iloc[0]
table["Changes"] = "speed only"
table.loc[(table.amp != baseline.amp) | (table.tf32 != baseline.tf32), "Changes"] = "precision"
for axis in ("batch_size", "accumulation_steps"):
    table.loc[table[axis] != baseline[axis], "Changes"] = "what is learned"
table.loc[baseline.name, "Changes"] = "(the baseline)"

lines = [
    "| Settings | Samples/s (95% interval) | Speed-up | Changes |",
    "| --- | ---: | ---: | --- |",
]
for row in table.to_dict("records"):
    settings = row["case"].partition("[")[2].removesuffix("]").replace(",", ", ")
    rate, low, high = (row[f"samples_per_second{end}"] for end in ("", "_low", "_high"))
    gain = "~" if row["speedup_low"] <= 1 <= row["speedup_high"] else f"{row['speedup']:.2f}×"
    lines.append(
        f"| {settings} | {rate:,.0f} ({low:,.0f}–{high:,.0f}) | {gain} | {row['Changes']} |"
    )

readme = ROOT / "README.md"
text = readme.read_text(encoding="utf-8")
markdown = "\n".join(lines)
between = r"(?<=<!-- table -->\n).*(?=<!-- end -->)"
readme.write_text(re.sub(between, lambda _: f"{markdown}\n", text, flags=re.S), encoding="utf-8")
print(markdown)
