"""How figures are written."""

from trainsweep.report import numbers


def test_a_count_has_no_exponent():
    written = [numbers.count(value) for value in (1e-5, 0.153, 2, 9.99, 712.4, 12345)]
    assert written == ["<0.01", "0.15", "2", "10", "712", "12,345"]
