import pytest

from trainsweep.analysis.remedies import COPY_REMEDY, remedy_for_line


@pytest.mark.parametrize(
    ("code", "causes", "remedy"),
    [
        ("trainer.fit(model)", ["scaler"], "fused=True"),
        ("static.copy_(x)", [None], COPY_REMEDY),
        ("graph.replay()", [], "a cheaper model"),
    ],
)
def test_a_lines_remedy_fits_what_it_waits_for(code, causes, remedy):
    line = {"file": "train.py", "line": 1, "code": code, "phase": "other"}
    waits = [line | {"cause": cause} for cause in causes]
    assert remedy in remedy_for_line(line, {"settings": {}, "gpu": "H100", "waits": waits})
