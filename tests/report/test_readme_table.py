import sys

from scripts import readme_table
from tests.support.results import TUNED, around, case, save


def test_each_row_says_what_it_changes_against_the_baseline(tmp_path, monkeypatch):
    path = save(
        tmp_path / "r.json",
        case(around(100)),
        case(around(200), {"num_workers": 0}),
        case(around(300), {"num_workers": 0, "batch_size": 256}),
        case(around(400), TUNED | {"fused_optimizer": True, "amp": "bf16"}),
        case("skipped", {"tf32": True}),
    )
    monkeypatch.setattr(sys, "argv", ["readme_table.py", str(path)])
    lines = readme_table.markdown(readme_table.measured()).splitlines()[2:]
    rows = [[cell.strip() for cell in line.split("|")] for line in lines]
    assert [(row[1], row[3], row[4]) for row in rows] == [
        ("transform_on=device, data_on=device, amp=bf16, fused_optimizer", "4.00×", "precision"),
        ("batch_size=256, num_workers=0", "3.00×", "what is learned"),
        ("num_workers=0", "2.00×", "speed only"),
        ("baseline: batch_size=64, num_workers=4", "1.00×", ""),
    ]
