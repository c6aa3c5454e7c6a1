"""jaxols fit, on files as people save them."""

import datetime
import decimal
import gc
import gzip
import io
import json
import os
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

from jaxols import cli
from jaxols.files import cache, delimited, fitting, parquet

FRAME = pd.DataFrame(
    {
        "shop": ["007", "Côte, d'Or"] * 8,
        "day": pd.date_range("2024-01-05", periods=16),
        "x": [1000.5 + 7 * i % 11 * 250.25 for i in range(16)],
        "y": [np.nan, *(i * i % 13 - 6.5 for i in range(15))],
    }
)
CLEAN = FRAME.to_csv(index=False)
HEADER, *LINES = CLEAN.splitlines()

X = np.arange(60)
Y = 2 * X + X * X % 7 + 0.5
ROWS = [f"r{x},{x},{y},ok" for x, y in zip(X, Y, strict=True)]


def text(*lines, header="name,x,y,note"):
    return "\n".join([header, *lines, ""])


def with_notes(notes):
    return text(*(row.replace("ok", notes.get(i, "ok")) for i, row in enumerate(ROWS)))


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the command on some contents, and returns the table that it writes or its error message."""
    monkeypatch.chdir(tmp_path)

    def run(contents, formula="y ~ x + day", *options, name="in.csv", out="out.parquet"):
        if contents is not None:
            (tmp_path / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
        monkeypatch.setattr(sys, "argv", ["jaxols", "fit", name, formula, "--out", out, *options])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        return stopped.value.code or (pd.read_parquet(out) if out.endswith("parquet") else (tmp_path / out).read_text())

    return run


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    """A large file is parsed in blocks and fitted in parts."""
    if request.param == "large":
        monkeypatch.setattr(fitting, "PART_BYTES", 400)
        monkeypatch.setattr(delimited, "_BLOCK_SIZE", 120)


def sheet(rows):
    book, buffer = pytest.importorskip("openpyxl").Workbook(), io.BytesIO()
    for row in rows:
        book.active.append(row)
    book.save(buffer)
    return buffer.getvalue()


def assert_line(tidy, x, y):
    """With its errors, which a row too many or too few would change."""
    assert not isinstance(tidy, str), tidy
    expected = smf.ols("y ~ x", pd.DataFrame({"x": np.asarray(x, float), "y": np.asarray(y, float)})).fit()
    assert_allclose([tidy.estimate, tidy.std_error], [expected.params, expected.bse], rtol=1e-6)


def assert_clean_result(tidy):
    days = FRAME.assign(day=(FRAME.day - pd.Timestamp(0)).dt.days)
    expected = [smf.ols("y ~ x + day", rows).fit() for _, rows in days.groupby("shop")]
    assert tidy.shop.unique().tolist() == ["007", "Côte, d'Or"]
    assert_allclose([tidy.estimate, tidy.std_error], np.hstack([[fit.params, fit.bse] for fit in expected]), rtol=1e-6)


def workbook():
    buffer = io.BytesIO()
    with pd.ExcelWriter(buffer, engine="openpyxl") as writer:
        pd.DataFrame({"notes": ["none"]}).to_excel(writer, sheet_name="About")
        FRAME.to_excel(writer, sheet_name="Data", index=False, startrow=2, startcol=1)
    return buffer.getvalue()


SAVED = {
    "clean.csv": lambda: CLEAN,
    "excel.csv": lambda: (
        "\ufeff" + FRAME.to_csv(index=False, sep=";", decimal=",", date_format="%d.%m.%Y", lineterminator="\r\n")
    ),
    "title.csv": lambda: "\n".join(
        ["Sales, by shop", "", "x", HEADER.upper(), "", *LINES[:5], "  ", ",,,", *LINES[5:], "", ""]
    ),
    "padded.tsv": lambda: FRAME.to_csv(index=False, sep="\t", na_rep="N/A").replace("\t", " \t  "),
    "thousands.csv": lambda: FRAME.assign(x=FRAME.x.map("${:,.2f}".format)).to_csv(index=False, na_rep="-"),
    "european.csv": lambda: FRAME.assign(x=FRAME.x.map("{:_.2f}".format).str.translate({95: ".", 46: ","})).to_csv(
        index=False, sep=";", decimal=","
    ),
    "american.csv": lambda: FRAME.to_csv(index=False, date_format="%m/%d/%Y %H:%M"),
    "british.csv": lambda: FRAME.to_csv(index=False, date_format="%d/%m/%y"),
    "words.csv": lambda: FRAME.to_csv(index=False, date_format="%b %d, %Y"),
    "packed.csv.gz": lambda: gzip.compress(CLEAN.encode()),
    "table.parquet": lambda: FRAME.to_parquet(),
    "book.xlsx": workbook,
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(run, name):
    if name.endswith("xlsx"):
        pytest.importorskip("openpyxl")
        pytest.importorskip("python_calamine")
    assert_clean_result(run(SAVED[name](), "y ~ x + day", "--by", "shop", name=name))


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (CLEAN.replace(",-2.5\n", ",oops\n", 1), "'y' has 'oops' in line 5"),
        (CLEAN.replace("1000.5", "about 5", 1), "'x' has 'about 5' in line 2, which is not a number"),
        (CLEAN.replace("2024-01-07", "soon"), "'day' has 'soon' in line 4"),
        (FRAME[:8].to_csv(date_format="%d/%m/%Y"), "--dates"),
        (
            "day;x;y\n1;1.234;5\n2;3;4\n",
            "'1.234' in line 2, whose mark may separate decimals or thousands. Say which with --decimal",
        ),
        (CLEAN + "Source: a survey\n", "Line 18 has 1 cells"),
        (CLEAN.replace("day", "days"), "Did you mean 'days'"),
        (CLEAN.replace("shop", "x"), "2 columns named 'x'"),
        (CLEAN.encode("cp1252"), "--encoding"),
        (CLEAN + "Total,,9,9\n", "Line 18 begins with 'Total'"),
        (HEADER, "no rows"),
        ("", "empty"),
    ],
)
def test_a_failure_names_its_cause_and_leaves_the_output_alone(run, tmp_path, contents, message):
    (tmp_path / "out.parquet").write_text("precious")
    assert message in run(contents)
    assert {path.name: path.read_bytes()[:8] for path in tmp_path.glob("[!i]*")} == {"out.parquet": b"precious"}


@pytest.mark.filterwarnings("error::ResourceWarning", "error::pytest.PytestUnraisableExceptionWarning")
def test_a_refusal_leaves_no_file_open(run, size):
    assert "oops" in run(text(*ROWS[:9], "r,1,oops,", *ROWS), "y ~ x")
    gc.collect()


def test_options_settle_what_is_ambiguous(run):
    contents = "t;x;y\n01/02/2024;1.234;5\n01/03/2024;3.000;4\n01/05/2024;2.500;9\n".encode("utf-16")
    found = run(contents, "x ~ t", "--decimal", ",", "--dates", "mdy", "--encoding", "utf-16")
    assert_allclose(found.estimate[1], np.polyfit([2, 3, 5], [1234, 3000, 2500], 1)[0])


def test_the_output_never_replaces_the_input(run, tmp_path):
    (tmp_path / "link.csv").symlink_to("in.csv")
    assert "would change the input" in run(CLEAN, out="link.csv")
    assert (tmp_path / "in.csv").read_text() == CLEAN


def test_labels_stay_text(run, capsys):
    labels = ["=1+1", "[red]\x1b[2J"]
    contents = FRAME.assign(shop=labels * 8).to_csv()
    assert run(contents, "y ~ x", "--by", "shop").shop.unique().tolist() == labels
    assert "[red]\\x1b[2J" in capsys.readouterr().out
    assert '"\'=1+1"' in run(contents, "y ~ x", "--by", "shop", out="out.csv")
    assert '"[red]\\x1b[2J"' in run(contents, "y ~ x", "--by", "shop", out="out.csv")
    assert json.loads(run(contents, "y ~ x", "--by", "shop", out="out.json"))[0]["shop"] == "=1+1"


@pytest.mark.parametrize("out", ["out.csv", "out.json"])
def test_no_control_code_reaches_a_text_file(run, out):
    labels = ["a\x9b2J\x07", "b\x1b]0;\u00a0\nc"]
    written = run(FRAME.assign(shop=labels * 8).to_csv(), "y ~ 0 + shop", out=out)
    assert set(written) & set("\x9b\x07\x1b\u00a0") == {"\u00a0"}
    if out.endswith("json"):
        assert [row["term"] for row in json.loads(written)] == [f"shop[{label}]" for label in labels]


@pytest.mark.parametrize("labels", [["Nord", "NORD"], ["0.5", "0.50"]])
def test_labels_that_nearly_match_stay_apart_with_a_note(run, capsys, labels):
    assert run(FRAME.assign(shop=labels * 8).to_csv(), "y ~ x", "--by", "shop").shop.nunique() == 2
    assert "count as different labels" in capsys.readouterr().out


def test_windows_and_a_picture(run, tmp_path):
    tidy = run(CLEAN, "y ~ x", "--by", "shop", "--time", "day", "--window", "5", "--plot", "out.png")
    assert tidy.day.iloc[-1] == datetime.datetime(2024, 1, 20)
    assert_allclose(tidy.estimate[-2:], smf.ols("y ~ x", FRAME[1::2][-5:]).fit().params)
    assert (tmp_path / "out.png").stat().st_size > 5000


@pytest.mark.parametrize("is_folder", [False, True])
def test_a_large_input_is_streamed_to_the_same_result(run, monkeypatch, rng, tmp_path, is_folder):
    frame = pd.DataFrame(
        {"k": np.repeat(["1", "2", "x"], 100), "x": rng.normal(size=300) + 1e9, "y": rng.normal(size=300)}
    )
    frame["c"] = np.where(frame.index % 100 < 60, "late", "early")
    if is_folder:
        frame.to_parquet(tmp_path / "in", partition_cols=["k"], max_rows_per_group=40)
    monkeypatch.setattr(fitting, "PART_BYTES", 1000)
    monkeypatch.setattr(delimited, "_BLOCK_SIZE", 2000)
    monkeypatch.setattr(fitting, "fit_table", None)
    found = run(
        None if is_folder else frame.to_csv(),
        "y ~ c + x",
        "--by",
        "k",
        "--cov",
        "hc1",
        name="in" if is_folder else "in.csv",
    )
    expected = smf.ols("y ~ c + I(x - 1e9)", frame[200:]).fit(cov_type="HC1")
    assert found.term[-3:].tolist() == ["Intercept", "c[T.late]", "x"]
    assert_allclose([found.estimate[-2:], found.std_error[-2:]], [expected.params[1:], expected.bse[1:]])


def test_standard_input_in_a_process_of_its_own():
    def run(formula):
        return subprocess.run(
            [sys.executable, "-m", "jaxols", "fit", "-", formula], input=CLEAN, capture_output=True, text=True
        )

    good, bad = run("y ~ x"), run("y ~ z")
    assert f"{smf.ols('y ~ x', FRAME).fit().params.x:.5g}" in good.stdout
    assert "1 row was left out: 1 with no value of y." in good.stdout
    assert (good.returncode, good.stderr, bad.returncode, bad.stderr.count("\n")) == (0, "", 1, 1)


def test_the_cache_heals_and_stays_small(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    environment |= {"XDG_CACHE_HOME": str(tmp_path), "JAXOLS_BACKEND": "xla"}

    def run():
        command = [sys.executable, "-m", "jaxols", "fit", "-", "y ~ x"]
        done = subprocess.run(command, input=CLEAN, capture_output=True, text=True, env=environment, check=True)
        return done.stdout, done.stderr

    (tmp_path / "jaxols").mkdir()
    with (old := tmp_path / "jaxols" / "old-cache").open("wb") as file:
        file.truncate(cache.MAX_BYTES)
    os.utime(old, (0, 0))
    first, _ = run()
    assert not old.exists()
    entry = max((tmp_path / "jaxols").iterdir(), key=lambda path: path.stat().st_size)
    entry.write_bytes(entry.read_bytes()[:50])
    assert run() == (first, "")
    assert entry.stat().st_size > 50


def test_amounts_with_the_digits_of_a_date_stay_numbers(run):
    tidy = run("x,y\n20240131.12,1\n20240132.12,3\n20240134.12,7\n", "y ~ x")
    assert_allclose(tidy.estimate[1], 2, rtol=1e-7)


LAID_OUT = {
    "comments": "# made by hand, in 2024\n" * 150 + text("#", *ROWS[:30], '# she said, "no', *ROWS[30:], "#end"),
    "commented header": text(*ROWS, header="# name,x,y,note"),
    "hashes as labels": text(*(f"#{row}" for row in ROWS)),
    "an error as a label": text(*ROWS).replace("r30,", "#N/A,"),
    "units": text(",1/s,(m2),", "-,2015=100,1000 USD,text", *ROWS),
    "footnotes": text(*ROWS, "", "Copyright 2023 Someone", "Source: a, b, c, d", "1 Provisional,,,"),
    "empty rows": text(*ROWS[:20], ",,,", *ROWS[20:40], "", " ", *ROWS[40:]),
    "quotes": with_notes({9: '"two\nlines, and ""more""\n# and more"', 30: '5" disk', 40: ' "a, b" ', 50: '"a" b'}),
    "an address": with_notes({30: '"Jo\nFlat 4, 12, Main St, Springfield"'}),
    "a huge cell": with_notes({0: "a" * 140_000, 30: '"' + ("a," * 900 + "\n") * 1500 + '"'}),
    "numbered columns": text("1,2,3,4", *ROWS),
    "numbers in brackets": text("(1),(2),(3),(4)", *ROWS),
    "years under the names": text(",2020,2021,", *ROWS),
    "a last firm called Total SA": text(*ROWS).replace("r59,", "Total SA,"),
    "a last firm called Total, as others are": text(*ROWS).replace("r58,", "Total,").replace("r59,", "Total,"),
    "a firm called Total": text(*ROWS).replace("r30,", "Total,").replace("r0,", "Total Wine,"),
}


@pytest.mark.parametrize("name", LAID_OUT)
def test_what_stands_around_the_rows(run, size, name):
    assert_line(run(LAID_OUT[name], "y ~ x"), X, Y)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        *((with_notes({i: '"big one'}), f"Line {i + 2} opens a quote") for i in (0, *range(28, 38), 58)),
        (with_notes({20: '"big', 30: '"small"'}), "Line 22 opens a quote"),
        (with_notes({20: '"', 21: '"'}), "Line 22 opens a quote"),
        (with_notes({20: '"big', 40: '12"'}), "Line 22 opens a quote"),
        (with_notes({20: '"big, old\n', 40: '12"'}), "Line 22 opens a quote"),
        (text(*ROWS).replace("r20", '"r20').replace("r30", 'r30"'), "Line 22 opens a quote"),
        (text(*ROWS, "Total,9,9,", "Source: me,,,"), "Line 62 begins with 'Total'"),
        ("i,a,x,y\n0,a,1,2\n1,b,2,5\n\n2,GRAND TOTAL,9,9\n\nA note\n", "Line 5 begins with 'GRAND TOTAL'"),
        (text(*ROWS, "Average,29.5,61,"), "Line 62 begins with 'Average'"),
        (text(*ROWS[:3], f"Subtotal,3,{Y[:3].sum()},", *ROWS[3:]), "Line 5 begins with 'Subtotal'"),
        (text(*ROWS[:30], "#" + ROWS[30], *ROWS[31:]), "Line 32 begins with '#r30'.*--comments"),
        (text(*ROWS[:30], "name,x,y,note", *ROWS[30:]), "1 in line 1, 2 in line 32.*--table 1"),
        (text(*ROWS[:9], "", "y,x,a,b,c", "1,2,3,4,5"), "1 in line 1, 2 in line 12"),
        (text(*ROWS[:30], "", "A note", *ROWS[30:]), "Line 33 has 1 cells"),
        (text(*ROWS, "", "r60,60"), "Line 63 has 2 cells"),
        (with_notes({3: '"a\nb"'}).replace("r40,40", "r40,4o"), "'4o' in line 43"),
        (text("r1,,oops,", *ROWS), "'oops' in line 2"),
    ],
    ids=lambda value: value[:20],
)
def test_rows_are_never_lost_or_added_in_silence(run, size, contents, message):
    assert re.search(message, run(contents, "y ~ x"))


@pytest.mark.parametrize("label", ["", "All shops", "合計"])
def test_a_last_row_of_sums_needs_no_known_label(run, label):
    assert "Line 62 begins with" in run(text(*ROWS, f"{label},{X.sum()},{Y.sum()},"), "y ~ x")


@pytest.mark.parametrize(
    ("lines", "line"),
    [
        ([f"World,{X.sum()},{Y.sum()},", *ROWS], 2),
        ([*ROWS[:30], f"North total,{X[:30].sum()},{Y[:30].sum()},", *ROWS[30:]], 32),
        ([*ROWS[:30], f"Total,{X.sum()},{Y.sum()},", *ROWS[30:]], 32),
        ([*ROWS, f",{X.sum()},{Y.sum()},", f",{X.mean()},{Y.mean()},"], 62),
        ([*ROWS, f"Mean,{X.mean()},{Y.mean():.1f},", "SD,17.5,35,"], 62),
        ([*ROWS, "Median,29.5,60,"], 62),
        ([*ROWS, "Total (weighted),31,64,"], 62),
    ],
)
def test_a_summary_row_is_found_wherever_it_stands(run, size, lines, line):
    assert f"Line {line} begins with" in run(text(*lines), "y ~ x")


def test_options_settle_which_lines_are_rows(run):
    contents = text(*ROWS[:30], "#" + ROWS[30], *ROWS[31:]).replace("r59", "Total")
    assert_line(run(contents, "y ~ x", "--real", "Total", "--no-comments"), X, Y)
    assert_line(run(contents, "y ~ x", "--real", "Total", "--comments"), np.delete(X, 30), np.delete(Y, 30))


def test_a_column_goes_by_any_of_its_header_rows(run):
    days = pd.date_range("2024-01-01", periods=60)
    frame = pd.DataFrame({("Close", "7203.T"): Y, ("Open", "7203.T"): X}, days.rename("Date"))
    contents = frame.rename_axis(columns=["Price", "Ticker"]).to_csv()
    assert_line(run(contents, "Close ~ Date"), (days - pd.Timestamp(0)).days, Y)
    assert_line(run(contents, "Close ~ Open"), X, Y)


@pytest.mark.parametrize("name", ["in.csv", "in.xlsx"])
def test_a_published_file_with_several_tables(run, name):
    months = [200001 + i // 12 * 100 + i % 12 for i in range(50)]
    rows = [
        *(["This file was made from the 202312 database."], ["The rate is from Someone", " Inc."], []),
        *(["", "Mkt-RF", "SMB"], *zip(months[::-1], X.tolist(), Y.tolist(), strict=False), []),
        *([" Annual Factors: January-December "], ["", "Mkt-RF", "SMB"]),
        *zip(range(2000, 2010), X[50:].tolist(), Y[50:].tolist(), strict=True),
        *([], ["Copyright 2023 Someone"]),
    ]
    contents = sheet(rows) if name.endswith("xlsx") else "".join(",  ".join(map(str, row)) + "\r\n" for row in rows)

    def fit(*options):
        return run(contents, "SMB ~ `Mkt-RF`", *options, name=name)

    assert "1 in line 4, 2 in line 57 ('Annual Factors: January-December'). Choose one, as in --table 1" in fit()
    assert "There is no table 3" in fit("--table", "3")
    assert "without a name goes by column1" in fit("--table", "1", "--time", "date")
    assert_line(fit("--table", "1"), X[:50], Y[:50])
    assert_line(fit("--table", "2"), X[50:], Y[50:])
    rolling = fit("--table", "1", "--time", "column1", "--window", "12")
    assert rolling.column1.iloc[-1] == months[-1]
    assert_line(rolling[-2:], X[:12], Y[:12])


def test_gistemp(run, data):
    contents = (data / "files" / "gistemp.csv").read_text()
    frame = pd.read_csv(io.StringIO(contents), skiprows=1, na_values="***")
    tidy = run(contents, "`J-D` ~ Year")
    assert_line(tidy, frame.Year, frame["J-D"])
    assert_allclose(tidy.estimate[1], 0.00726431, rtol=1e-6)


@pytest.mark.parametrize("mark", ["***", "*****", "#DIV/0!", "#VALUE!", "#REF!", ":", "k.A."])
def test_marks_for_missing_values(run, mark):
    contents = text(f"r,{mark},{mark},", *ROWS, f"r,1,{mark},")
    assert_line(run(contents, "y ~ x", *(["--na", mark] if mark == "k.A." else [])), X, Y)


def test_a_line_of_dashes_is_no_group(run):
    assert_line(run(text("---,-,-,", *ROWS), "y ~ x", "--by", "note"), X, Y)


def test_stars_can_be_labels(run):
    assert run("y,g\n1,*\n2,*\n5,**\n8,**\n", "y ~ g").estimate.tolist() == pytest.approx([1.5, 5])


@pytest.mark.parametrize("name", ["in.csv", "in.parquet"])
@pytest.mark.parametrize(
    "code", ["-999", "-99.99", "-9.99", "-9999", "-999.9", "9999", "-32768", "-1e+30", "9.96921e+36"]
)
def test_codes_for_missing_values(run, name, code):
    frame = pd.DataFrame({"x": range(1, 9), "y": [float(code)] * 2 + [3.1, 3.9, 5.2, 5.8, 7.1, 8.0]})
    contents = frame.to_csv() if name.endswith("csv") else frame.astype("float32").to_parquet()
    assert f"Pass --na {code} if it is, and --real {code} if not" in run(contents, "y ~ x", name=name)
    assert_allclose(run(contents, "y ~ x", "--na", code, name=name).estimate[1], 0.991429, rtol=1e-6)
    assert_line(run(contents, "y ~ x", "--real", code, name=name), frame.x, frame.y)


@pytest.mark.parametrize(
    "values",
    [
        X - 99,
        [9.99, 99.99, 999, 499, -9.99, -12, *Y[6:]],
        [99, *X[1:] % 9],
        [999, *X[1:] % 13 * 12],
        [-9.99, *(X[1:] - 30) / 4],
        [1e7, *X[1:]],
        [0, 9, 99, 999] * 15,
        [4.99, 9.99, 19.99, 99.99, -9.99, -19.99] * 10,
    ],
)
def test_nines_among_their_like_are_values(run, values):
    assert_line(run(pd.DataFrame({"x": values, "y": Y}).to_csv(), "y ~ x"), values, Y)


@pytest.mark.parametrize(("code", "others"), [(-9.99, (X - 30) / 2), (999, X * 7), (-999, X + 0.99)])
def test_a_code_that_repeats_need_not_lie_far_out(run, code, others):
    contents = pd.DataFrame({"x": [code] * 4 + list(others), "y": [1] * 4 + list(Y)}).to_csv()
    assert f"Pass --na {code} if" in run(contents, "y ~ x")
    assert_line(run(contents, "y ~ x", "--na", str(code)), others, Y)


@pytest.mark.parametrize("form", ["EUR {}", "R$ {}", "{}-", "{}*", '="{}"', "{}kg", "{:.0f} kg"])
def test_amounts_in_an_unknown_form_are_no_category(run, form):
    assert "in line 2, which is not a number" in run(pd.DataFrame({"x": map(form.format, Y), "y": X}).to_csv(), "y ~ x")


def test_a_percentage_without_its_sign_is_ambiguous(run):
    assert "'7' in line 4, which lacks the %" in run("x,y\n0,1\n5%,2\n7,4\n9%,4\n", "y ~ x")


@pytest.mark.parametrize(
    "form",
    [
        "%b-%y",
        "%b-%Y",
        "%m/%Y",
        "%Y-%b",
        "%d/%b/%Y",
        "%Y年%m月%d日",
        "%a %b. %d, %Y",
        "%B %dst, %Y",
        "%Y%m%dT%H%M%S",
        "%Y-%m-%dT%H",
        "%Y-%m-%d %H:%M:%S,%f",
    ],
)
def test_any_marks_may_separate_the_fields_of_a_date(run, form):
    days = pd.date_range("2015-01-01", periods=60, freq="MS")
    contents = pd.DataFrame({"day": days, "y": Y}).to_csv(date_format=form)
    assert_line(run(contents, "y ~ day"), (days - pd.Timestamp(0)).days, Y)


def test_a_clock_of_twelve_hours(run):
    times = pd.date_range("1970-01-01", periods=60, freq="721min")
    contents = pd.DataFrame({"t": times, "y": Y}).to_csv(date_format="%m/%d/%Y %I:%M:%S %p")
    assert_line(run(contents, "y ~ t"), X * 721 / 1440, Y)


@pytest.mark.parametrize(
    "codes",
    [
        ["1.1", "1.10", "1.2"],
        ["1.2.10", "1.2.3", "1.20.1"],
        ["007", "07", "7"],
        ["01", "02", "10"],
        ["1E3", "1e3", "2"],
        [str(9 * 10**17 + i) for i in range(3)],
        [str(10**20 + i * 10**6) for i in range(3)],
        ["2", "10", "100"],
        ["0.5", "2.5", "10.5"],
    ],
    ids=" ".join,
)
def test_levels_are_as_written_and_numbers_are_in_order(run, size, codes):
    tidy = run(pd.DataFrame({"code": np.repeat(codes, 20), "y": Y}).to_csv(), "y ~ 0 + C(code)")
    assert tidy.term.tolist() == [f"C(code)[{code}]" for code in codes]
    assert_allclose(tidy.estimate, Y.reshape(3, 20).mean(1))


def test_labels_do_not_merge_where_they_are_numbers_too(run):
    assert "'1.10' in line 3, the same number as '1.1'" in run("g,y\n1.1,1\n1.10,2\n2,3\n", "y ~ C(g) + I(g > 1.5)")


@pytest.mark.parametrize("name", ["in.csv", "in.parquet"])
@pytest.mark.parametrize("kind", ["str", "category"])
def test_a_label_is_one_however_unicode_spells_it(run, name, kind):
    frame = pd.DataFrame({"g": pd.Series(["Z\u00fcrich", "Zu\u0308rich"] * 30, dtype=kind), "x": X, "y": Y})
    tidy = run(frame.to_csv() if name.endswith("csv") else frame.to_parquet(), "y ~ x", "--by", "g", name=name)
    assert tidy.g.tolist() == ["Z\u00fcrich"] * 2
    assert_line(tidy, X, Y)


def test_a_workbook_keeps_its_numbers(run):
    prices, sold = [1.459, 1.519, 1.629, 1.749], [70.82, 69.5, 67.42, 65.1]
    rows = [["price", "sold"], [1.459, "70,82"], ["1,519", 69.5], [1.629, "67,42"], [1.749, "65,1"], [1.8, "#DIV/0!"]]
    assert_line(run(sheet(rows), "sold ~ price", name="in.xlsx"), prices, sold)
    tidy = run(sheet([["g", "y"], [10.125, 1], [2.125, 2], [2.125, 4]]), "y ~ 0 + C(g)", name="in.xlsx")
    assert tidy.term.tolist() == ["C(g)[2.125]", "C(g)[10.125]"]


@pytest.mark.parametrize("separator", "\t|;")
def test_a_point_may_separate_thousands(run, separator):
    contents = "x,y\n950,1\n1.200,2\n2.400,4\n870,1\n".replace(",", separator)
    assert "'1.200' in line 3, whose mark may" in run(contents, "y ~ x")
    assert_line(run(contents, "y ~ x", "--decimal", ","), [950, 1200, 2400, 870], [1, 2, 4, 1])


@pytest.mark.parametrize("name", ["in.xlsx", "in.csv", "in.parquet"])
def test_times_and_durations_count_in_days(run, name):
    times = [datetime.time(x // 4, x % 4 * 15) for x in X.tolist()]
    spans = [datetime.timedelta(hours=x, milliseconds=500) for x in X.tolist()]
    frame = pd.DataFrame({"t": times, "d": spans, "y": Y})
    if name.endswith("xlsx"):
        contents = sheet([["t", "d", "y"], *zip(times, spans, Y.tolist(), strict=True)])
    else:
        contents = frame.to_csv() if name.endswith("csv") else frame.to_parquet()
    assert_line(run(contents, "y ~ t", name=name), X / 96, Y)
    assert_line(run(contents, "y ~ d", name=name), (X + 0.5 / 3600) / 24, Y)
    assert "14:45:00" in run(contents, "y ~ 1", "--time", "t", "--window", "3", name=name, out="out.csv")


def test_a_time_without_seconds_is_ambiguous(run):
    assert "'12:30' in line 2, which does not show hours" in run("t,y\n12:30,1\n13:10,2\n14:00,2\n", "y ~ t")


@pytest.mark.parametrize("zone", ["UTC", "America/New_York", "Asia/Kolkata", "Australia/Adelaide"])
@pytest.mark.parametrize("form", [None, "%d.%m.%Y %H:%M %z"])
def test_times_keep_their_clock_and_their_instant(run, size, zone, form):
    times = pd.date_range("2024-01-20", periods=60, freq="127h", tz=zone)
    contents = pd.DataFrame({"t": times, "y": Y}).to_csv(date_format=form)
    assert_line(run(contents, "y ~ I(t.dt.hour)"), times.hour, Y)
    assert_line(run(contents, "y ~ t"), (times - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1), Y)


def test_times_from_several_zones_have_no_one_clock(run):
    contents = "t,y\n1970-01-02T12:00+12:00,1\n1970-01-02T18:00-06:00,2\n1970-01-04T00:00Z,5\n"
    assert_line(run(contents, "y ~ t"), [1, 2, 3], [1, 2, 5])
    assert "in line 3, which is in another time zone" in run(contents, "y ~ I(t.dt.hour)")
    assert "in line 4, which is not a date written like" in run(contents.replace("Z", ""), "y ~ t")


@pytest.mark.parametrize(
    ("first", "step", "is_clear"), [(1960, 12, True), (1975, 6, True), (1950, 2, False), (1925, 19, False)]
)
def test_years_of_two_digits(run, first, step, is_clear):
    days = pd.date_range(f"{first}-01-31", periods=60, freq=f"{step}ME")
    contents = pd.DataFrame({"day": days, "y": Y}).to_csv(date_format="%d/%m/%y")
    if not is_clear:
        assert "--first-year" in run(contents, "y ~ day")
    tidy = run(contents, "y ~ day", *([] if is_clear else ["--first-year", str(first)]))
    assert_line(tidy, (days - pd.Timestamp(0)).days, Y)


def test_a_folder_has_the_parts_that_pyarrow_finds(run, tmp_path):
    frame = pd.DataFrame({"x": X, "y": Y})
    for name in ("_temporary/0/a.parquet", ".trash/a.parquet", "a.parquet", "more/000001_0"):
        (path := tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        part = frame[30:].astype(float).assign(unused="a") if name.endswith("0") else frame[:30].assign(unused=1)
        part.to_parquet(path)
    (tmp_path / "in" / "README.md").write_text("Two parts.")
    assert_line(run(None, "y ~ x", name="in"), X, Y)
    assert "hold 'unused' as int64 and" in run(None, "y ~ unused", name="in")
    path.write_bytes(path.read_bytes()[:-10])
    assert "000001_0 cannot be read" in run(None, "y ~ x", name="in")


@pytest.mark.parametrize("writer", ["pandas", "polars"])
def test_the_keys_of_a_folder(run, writer):
    frame = pd.DataFrame({"k": ["007", "7"] * 30, "c": ["NA", "a/b"] * 30, "x": X // 20 + 0.125, "y": Y})
    if writer == "polars":
        pytest.importorskip("polars").from_pandas(frame).write_parquet("in", partition_by=["k", "c", "x"])
    else:
        frame.to_parquet("in", partition_cols=["k", "c", "x"])
    tidy = run(None, "y ~ x", "--by", "k", name="in")
    assert tidy.k.tolist() == ["007", "007", "7", "7"]
    assert_line(tidy[:2], frame.x[::2], Y[::2])
    assert run(None, "y ~ 0 + c", name="in").term.tolist() == ["c[NA]", "c[a/b]"]


@pytest.mark.parametrize("is_ordered", [True, False])
def test_a_category_keeps_its_order(run, size, monkeypatch, is_ordered):
    monkeypatch.setattr(parquet, "_BLOCK_ROWS", 10)
    levels = pd.Categorical.from_codes(X // 20, ["low", "mid", "high"], is_ordered)
    contents = pd.DataFrame({"c": levels, "y": Y}).to_parquet()
    low, _, high = Y.reshape(3, 20).mean(1)
    assert_allclose(run(contents, "y ~ C(c, contr.poly)", name="in.parquet").estimate[1], (high - low) / 2**0.5)


@pytest.mark.parametrize("kind", [pa.decimal128(10, 2), pa.decimal256(50, 2)])
def test_decimals_are_numbers(run, kind):
    pq.write_table(pa.table({"x": pa.array([decimal.Decimal(x) / 4 for x in X.tolist()], kind), "y": Y}), "in.parquet")
    assert_line(run(None, "y ~ x", name="in.parquet"), X / 4, Y)


def test_a_stata_file(run):
    FRAME.to_stata("in.dta", convert_dates={"day": "td"}, version=118)
    assert_clean_result(run(None, "y ~ x + day", "--by", "shop", name="in.dta"))
    frame = pd.DataFrame({"age": X, "union": X // 30, "year": pd.date_range("1960", periods=60, freq="YS"), "y": Y})
    labels = {"age": {59: "59 or older"}, "union": {0: "out", 1: "in"}}
    frame.to_stata("in.dta", convert_dates={"year": "ty"}, value_labels=labels)
    assert_line(run(None, "y ~ age", name="in.dta"), X, Y)
    assert_line(run(None, "union ~ year", name="in.dta"), 1960 + X, X // 30)
    assert run(None, "y ~ union", name="in.dta").term.tolist() == ["Intercept", "union[T.in]"]
