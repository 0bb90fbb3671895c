from datetime import UTC, datetime, timedelta

import pytest

from trainsweep.analysis.csv_history import read_csv_series
from trainsweep.errors import InputError


@pytest.fixture
def values(tmp_path):
    """Each case's values, oldest first."""

    def read(text, encoding="utf-8"):
        (tmp_path / "h.csv").write_bytes(text.encode(encoding))
        return {s.case: [p.value for p in s.points] for s in read_csv_series(tmp_path / "h.csv")}

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize(
    "text",
    [
        "commit,value\na,1234.5\nb,987\n",
        'Nightly runs\r\n\r\n"Commit","Value"\r\n"a","1,234.5"\r\n\r\n"b","987"\r\n',
        "commit;value\na;1234,5\nb;987\n;\n",
        "commit;VALUE\na;1.234,5\nb;987\n",
        "commit\tvalue\na\t1 234,5\nb\t9,87e2\n",
        "value\n1234,5\n987",
    ],
    ids=range(6),
)
def test_csv_as_people_save_it(tmp_path, text, encoding):
    (tmp_path / "é x.csv").write_bytes(text.encode(encoding))
    (series,) = read_csv_series(tmp_path / "é x.csv")
    assert [(point.index, point.value) for point in series.points] == [(0, 1234.5), (1, 987)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a;value\nx;1.234\ny;987", 'line 2: "1.234" could be 1.234 or 1234'),
        ("value\n1\nfast", 'line 3: "fast" is not a number'),
        ("value\n1\n-2", "not a number above 0"),
        ("a,value\nx,1,5", "line 2 has more cells"),
        ("speed\n1", 'no column called "value"'),
    ],
)
def test_csv_that_cannot_be_read_for_sure_names_the_line(tmp_path, text, message):
    (tmp_path / "h.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_csv_series(tmp_path / "h.csv")


@pytest.mark.parametrize(
    "text",
    [
        "commit,value\n#107,1\nab,2\n#fix,3\n",
        "commit,value\n# 107,1\n# A note, with commas, in it\n#\n#108,2\n#TODO\n#109,3\n",
        "# value, in samples a second\ncommit,value\na,1\nb,2\nc,3\n",
        "# value\n1\n# new driver\n2\n#N/A\n3\n",
        "#,value\n1,1\n2,2\n3,3\n",
    ],
)
def test_a_name_may_start_with_a_hash_and_so_may_a_comment(values, text, capsys):
    assert (values(text), capsys.readouterr().err) == ({"h": [1, 2, 3]}, "")


@pytest.mark.parametrize(
    "text",
    [
        "commit,value\na,1\n# b,9\nc,2",
        "value\n1\n#9\n2",
        "commit,value\na,1\nTotal,9\nc,2",
        "date,value\n2026-01-01,1\n#2026-01-02,9\n2026-01-03,2",
    ],
)
def test_a_row_that_is_commented_out_or_a_total_is_named(values, text, capsys):
    assert values(text) == {"h": [1, 2]}
    assert "line 3 has a value, but is left out" in capsys.readouterr().err


def test_names_that_look_alike_are_one_series(values):
    names = ["é b", "é\u00a0b", "e\u0301  b\u200b", "\ufeffé\u202fb "]
    rows = "".join(f"{name},{n}\n" for n, name in enumerate(names, 1))
    assert values(f"case\u00a0,value\n{rows}") == {"é b": [1, 2, 3, 4]}


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_refused_with_the_remedy(values, encoding):
    with pytest.raises(InputError, match="Save the file as UTF-8"):
        values("case;value\r\nMaß;3\r\n", encoding)


# Across a year's end, so that the order of the text is not that of the dates.
DAYS = [datetime(2025, 12, 20, 9, tzinfo=UTC) + timedelta(days=9 * n) for n in range(6)]


@pytest.mark.parametrize("order", [range(6), range(5, -1, -1), [2, 0, 5, 1, 4, 3]])
@pytest.mark.parametrize(
    ("column", "spell"),
    [
        ("timestamp", datetime.isoformat),
        ("Date", "{:%d/%m/%Y}".format),
        ("Run date", "{:%m/%d/%y %I:%M %p}".format),
        ("Datum", "{:%d.%m.%Y %H:%M}".format),
        ("createdAt", "{:%Y/%m/%d}".format),
        ("time", "{:%a %b %d %H:%M:%S %Y %z}".format),
        ("day", "{:%d-%b-%y}".format),
        ("nightly", "{:%B %d, %Y}".format),
        ("date", "{:%Y%m%d}".format),
        ("date", "{:%Y%m%d-%H%M%S}".format),
        ("date", "{:%Y-%m-%d %H:%M:%S UTC}".format),
        ("date", lambda day: day.toordinal() - 693594),
        ("started_at", datetime.timestamp),
        ("ts", lambda day: int(day.timestamp() * 1000)),
    ],
)
def test_rows_are_ordered_by_any_usual_date(values, column, spell, order, capsys):
    rows = "".join(f'"{spell(DAYS[n])}",{n + 1}\n' for n in order)
    assert values(f"{column},value\n{rows}") == {"h": [1, 2, 3, 4, 5, 6]}
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    "text",
    [
        "date,value\n2026-01-02,3\n2026-01-01,2\n2026-01-01,1",
        "date,time,value\n2026-01-01,10:00,2\n2026-01-01,9:00,1\n2026-01-01,1:00 PM,3",
        "date,value\n2026-01-01T10:00+00:00,2\n2026-01-01T11:00+02:00,1\n2026-01-01T12:00,3",
        "date,value\n03/01/2026,3\n02/01/2026,2\n01/01/2026,1",
        "time,value\n1767398400,3\n1767312000,2\n1767225600,1",
        "time,value\n1900000000,1\n1200000000,2\n1500000000,3",
        "time,value\n9.5,1\n8.5,2\n7.5,3",
        "version,value\n2.3.10,1\n2.1.11,2\n2.2.12,3",
        "updates,value\n50000,1\n40000,2\n45000,3",
        "build,value\n#12,3\n#11,2\n#9,1",
        "commit date,run date,value\n20260103,20260201,1\n20260102,20260202,2\n20260101,20260203,3",
    ],
)
def test_what_orders_the_rows_and_what_does_not(values, text, capsys):
    assert (values(text), capsys.readouterr().err) == ({"h": [1, 2, 3]}, "")


def test_each_case_is_ordered_by_itself(values):
    rows = "a,2026-01-02,2\na,2026-01-01,1\nb,2026-01-02,4\nb,2026-01-01,3"
    assert values(f"case,date,value\n{rows}") == {"a": [1, 2], "b": [3, 4]}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("01/02/2026,1\n02/01/2026,2", 'line 2: "01/02/2026" is ambiguous.*day first or month'),
        ("2026-01-02,1\n2026-01-01,2\nsoon,3\n2026-01-03,4", 'line 4: "soon" is not a whole date'),
        ("2026-01-02,3\n,2\n2026-01-01,1", 'line 3: "" is not a whole date'),
        ("12.2025,1\n2026H1,2", "is not a whole date"),
        ("30 Dec,1\n31 Dec,2\n1 Jan,3", 'line 2: "30 Dec" is not a whole date'),
    ],
)
def test_an_order_that_cannot_be_known_is_refused(values, rows, message):
    with pytest.raises(InputError, match=message):
        values(f"date,value\n{rows}")


@pytest.mark.parametrize(
    "periods",
    [
        "2025-12,2026-01,2026-10",
        "2025/12,2026/2,2026/10",
        "12/2025,02/2026,10/2026",
        "202512,202601,202610",
        "2025-W52,2026-W9,2026-W12",
        "2025Q4,2026Q1,2026-Q3",
        "Dec 2025,Mar 2026,April 2026",
    ],
)
@pytest.mark.parametrize("order", [(2, 1, 0), (1, 2, 0)])
def test_rows_are_ordered_by_a_period(values, periods, order, capsys):
    rows = "".join(f"{periods.split(',')[n]},{n + 1}\n" for n in order)
    assert values(f"period,value\n{rows}") == {"h": [1, 2, 3]}
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    "text",
    [
        "year,value\n2026,2\n2025,1\n",
        "month,run,value\n2026-03,2026-03-09,2\n2026-03,2026-03-02,1\n",
        "week,build,value\nlate,8,2\nearly,7,1\n",
    ],
)
def test_the_most_exact_column_orders_the_rows(values, text):
    assert values(text) == {"h": [1, 2]}


@pytest.mark.parametrize("name", ["month", "week", "quarter", "period", "date"])
def test_a_column_named_like_a_date_is_read_whole_or_refused(values, name):
    with pytest.raises(InputError, match='line 3: "spring" is not a whole date'):
        values(f"{name},value\n2026-03,1\nspring,2\nwinter,3\n")
