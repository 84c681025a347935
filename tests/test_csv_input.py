"""The examples read CSV files as spreadsheets export them, and reject ambiguous ones."""

import importlib
import re
import sys
from datetime import date, timedelta
from pathlib import Path

import matplotlib
import pytest

pytest.importorskip("pandas")

VALUES = [1000 + 37 * (i * i % 11) - 0.25 * i for i in range(45)]
DAYS = [date(2018, 1, 1) + timedelta(i) for i in range(45)]
WEEKDAYS = [date(2018, 1, 1) + timedelta(i // 5 * 7 + i % 5) for i in range(45)]
MONTHS = [date(2018 + i // 12, i % 12 + 1, 1) for i in range(45)]


@pytest.fixture
def import_example(tmp_path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    return importlib.import_module


@pytest.fixture
def load_series(import_example):
    def load(content, options="", encoding="utf-8"):
        Path("series.csv").write_bytes(content.encode(encoding))
        forecast = import_example("forecast")
        return forecast.load_series(forecast.parse_options(["series.csv", *options.split()]))[
            0
        ].tolist()

    return load


def format_csv(header, row, times=DAYS, step=1):
    """`row` may use {t} (time), {v} (value), {i} (index) and {de} (value as 1.234,50)."""
    rows = [
        row.format(t=t, v=v, i=i, de=f"{v:,.2f}".translate(str.maketrans(",.", ".,")))
        for i, (t, v) in enumerate(zip(times, VALUES, strict=True))
    ]
    return "\n".join([header, *rows[::step]]) + "\n"


LAYOUTS = {
    "date second": ("units,when", "{v},{t}"),
    "step number second": ("units,n", "{v},{i}"),
    "remarks": ("date,units,remarks", '{t},{v},"rain; then\nsun, 2 h"'),
    "row index": (",date,units", "{i},{t},{v}"),
    "month name": ("date,units", "{t:%d %b %Y},{v}"),
    "month name first": ("date,units", '"{t:%B %d, %Y}",{v}'),
    "day first": ("date,units", "{t:%d/%m/%Y},{v}"),
    "month first": ("date,units", "{t:%m/%d/%y},{v}"),
    "first of the month": ("date,units", "{t:%d.%m.%Y},{v}", MONTHS),
    "compact date": ("date,units", "{t:%Y%m%d},{v}"),
    "compact month": ("date,units", "{t:%Y%m},{v}", MONTHS),
    "month and year": ("date,units", "{t:%b-%y},{v}", MONTHS),
    "business days": ("date,units", "{t},{v}", WEEKDAYS),
    "newest first": ("date,units", "{t},{v}", DAYS, -1),
    "title rows": ("Sales, 2018\nExported,2019-01-05\n\ndate,units", "{t},{v}"),
    "decimal comma": ("Sales, all\nShop, north\ndate;units", "{t:%d.%m.%Y};{de}"),
    "thousands separator": ("date,units", '{t},"{v:,.2f}"'),
    "tabs": ("date\tunits\t", "{t}\t{v}\t"),
    "blank lines": ("\ufeffdate,units\r", '"{t}", {v}\r\n'),
    "one column": ("units", "{v}"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_forecast_reads_layout_without_options(load_series, layout):
    assert load_series(format_csv(*LAYOUTS[layout])) == VALUES


@pytest.mark.parametrize(
    ("header", "row", "options"),
    [
        ("Rain\nt;rain;x", "{i};{v};1", "--skip 1 --column Rain"),
        ("t|rain", "{i}|{de}", "--delimiter | --decimal ,"),
        ("t,rain", "7,{v}", "--in-order"),
        ("t,rain,n", "7,{v},{i}", "--time n --column rain"),
        ("rain", "{de}", "--decimal ,"),
    ],
)
def test_forecast_options_override_detection(load_series, header, row, options):
    assert load_series(format_csv(header, row), options) == VALUES


def test_forecast_reads_named_encoding(load_series):
    assert load_series(format_csv("t,v", "{i},{v}"), "--encoding utf-16", "utf-16") == VALUES


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("t,v\n1,1\n1,2\n2,3", "line 3: the time '1' is repeated"),
        ("t,v\n1,1\n2,5\n4,3\n5,1", "line 4: the time '4' is repeated or follows a gap"),
        ("t,v\n2018-01-01,1\n2018-01-02,1\n2018-01-04,1", "line 4: the time '2018-01-04'"),
        ("t,v\n01/02/2024,1\n02/01/2024,2", "day or the month first"),
        ("t,v\n1,1\nTotal,1", "line 3: the time 'Total'"),
        ('t,v,note\n1,1,"a\nb"\n2,NaN,c', "line 4: v is 'NaN'"),
        ("t,v\n2018-01-01,n/a\n2018-01-02,1\n2018-01-03,1", "line 2: v is 'n/a'"),
        ("v\n1\n\n2", "line 3: v is ''"),
        ("v\n1\nn/a\n2\n3", "line 3: v is 'n/a'"),
        ("t;v\n1;1,500\n2;987", "line 2: '1,500' could be 1500 or 1.5; pass --decimal"),
        ("t,v\n1,1,5\n2,2,5", "line 2 has a field with no name"),
        ("t,a,b\n1,2,3", "--column one of ['t', 'a', 'b']"),
        ("1,2\n2,3", "for a header"),
        ('t,v\n1,"2\n3,4', "cannot parse"),
        ("", "needs a header"),
    ],
)
def test_forecast_rejects_ambiguous_or_incomplete_file(load_series, content, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        load_series(content)


def test_classify_finds_header_and_keeps_fields_as_text(import_example, capsys):
    rows = [f"{['NA', '007', 'null'][i % 3]};{i}, x" for i in range(30)]
    Path("texts.csv").write_text("\n".join(["Survey, 2018", "", "Label;Text", *rows]))
    import_example("classify").main(["texts.csv", "--cell=rnn", "--hidden=8", "--steps=1"])
    assert "6 for the test; labels: ['007', 'NA', 'null']" in capsys.readouterr().out


def test_missing_pandas_names_the_extra(import_example, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    monkeypatch.delitem(sys.modules, "series_input", raising=False)
    with pytest.raises(SystemExit, match=r"pip install.*examples"):
        import_example("options").run_main(lambda: import_example("forecast").main(["series.csv"]))
