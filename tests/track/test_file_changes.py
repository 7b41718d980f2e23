"""`steplab changes FILE.csv`, however the file was saved."""

import random
from datetime import date, timedelta

import pytest

import steplab

RNG = random.Random(1)
ROWS = [
    (name, date(2024, 1, 20) + timedelta(day), round(RNG.gauss(level, 2), 2))
    for day in range(40)
    for name, level in (("flat", 500), ("rises", 1200 if day < 25 else 1320))
]


def text(delimiter=",", day="%Y-%m-%d", number="{:.2f}".format, rows=ROWS):
    lines = [("series", "time", "value"), *((s, t.strftime(day), number(v)) for s, t, v in rows)]
    return "".join(delimiter.join(line) + "\n" for line in lines)


def german(value):
    return f"{value:,.2f}".translate(str.maketrans(",.", ".,"))


@pytest.fixture
def changes(tmp_path):
    def of(content, encoding="utf-8", **keys):
        (tmp_path / "file.csv").write_text(content, encoding)
        found = steplab.changes(tmp_path / "file.csv", **keys)
        return [(each.series, each.index, each.before, each.after) for each in found]

    return of


def test_the_command(cli):
    name = cli.write("file.csv", text())
    (change,) = cli.json("changes", name, status=1)["changes"]
    assert (change["series"], change["index"], change["time"]) == ("rises", 25, "2024-02-14")
    assert (change["before"], change["after"]) == pytest.approx((1200, 1320), abs=2)
    assert "improvement" in cli("changes", name, "--higher-is-better").stdout
    assert "No change" in cli("changes", name, "--min-effect", "20%").stdout
    assert "for the store" in cli.refusal("changes", name, "--ack", "all")
    assert "goes with a CSV" in cli.refusal("changes", "--dates", "dmy")


@pytest.mark.parametrize(
    "saved",
    [
        text(";", "%d.%m.%Y", german),
        text("\t", "%m/%d/%y", "{:,.2f} ms".format),
        text(day="%d %b %Y", number='"{:,.2f}"'.format),
        "Step times,,\n\n" + text().replace("\n", "\r\n,,\r\n") + "Total,,9\n",
        text(day="%m/%d/%Y", rows=RNG.sample(ROWS, len(ROWS))),
    ],
    ids=["german", "tabs and units", "spelt dates", "title and footer", "shuffled"],
)
@pytest.mark.filterwarnings("ignore:.*footer")
def test_a_spreadsheet_s_file_gives_the_clean_result(changes, saved):
    assert changes(saved, "utf-16") == changes(saved, "utf-8-sig") == changes(text()) != []


def test_ambiguous_dates_are_refused_until_settled(changes):
    days = [date(2024, month, day) for month in (1, 2, 3) for day in range(1, 9)]
    saved = text(day="%d/%m/%Y", rows=[("a", t, 10 if t.month < 3 else 12) for t in days])
    with pytest.raises(steplab.InputError, match="ambiguous; give --dates dmy or --dates mdy"):
        changes(saved)
    assert changes(saved, dates="dmy") == [("a", 16, 10, 12)]


def test_ambiguous_numbers_are_refused_until_settled(changes):
    saved = "series;time;value\n" + "".join(f"a;{n};{1 + n // 9},250\n" for n in range(18))
    with pytest.raises(steplab.InputError, match=r"line 2: '1,250' is ambiguous: 1\.25 or 1250"):
        changes(saved)
    assert changes(saved, decimal="comma") == [("a", 9, 1.25, 2.25)]
    assert changes(saved, decimal="point") == [("a", 9, 1250, 2250)]


def test_names_that_look_alike_are_pointed_out(changes):
    with pytest.warns(UserWarning, match="'flat' and 'Flat' look alike"):
        changes(text() + "".join(f"Flat,2025-01-0{day},1\n" for day in range(1, 8)))


def test_a_row_without_a_value_keeps_its_index(changes):
    saved = "series,time,value\na,0,n/a\n" + "".join(f"a,{n},{1 + n // 9}\n" for n in range(1, 18))
    with pytest.warns(UserWarning, match="line 2"):
        assert changes(saved) == [("a", 9, 1, 2)]


@pytest.mark.parametrize(
    ("content", "keys", "said"),
    [
        ("a,b\n1,2\n", {}, "lacks the header series,time,value"),
        ("series,time,value\n", {}, "no rows"),
        ("series,time,value\na,1,1,5\n", {}, "line 2 has 4 cells"),
        ("series,time,value\na,1,5 ms\na,2,5 s\n", {}, "a different unit"),
        ("series,time,value\na,abc123,5\n", {}, "--keep-order"),
        (text(), {"higher_is_better": "rise"}, "no series matches"),
        (text(), {"dates": "dym"}, "unknown order of dates"),
    ],
    ids=range(7),
)
def test_bad_input_names_its_cause(changes, content, keys, said):
    with pytest.raises(steplab.InputError, match=said):
        changes(content, **keys)
