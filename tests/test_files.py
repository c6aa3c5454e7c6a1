"""jaxols fit, on files as people save them."""

import datetime
import gzip
import io
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

from jaxols import cli
from jaxols.files import fitting, sources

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
    assert json.loads(run(contents, "y ~ x", "--by", "shop", out="out.json"))[0]["shop"] == "=1+1"


def test_labels_that_nearly_match_stay_apart_with_a_note(run, capsys):
    assert run(FRAME.assign(shop=["Nord", "NORD"] * 8).to_csv(), "y ~ x", "--by", "shop").shop.nunique() == 2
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
    monkeypatch.setattr(sources, "_BLOCK_BYTES", 2000)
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


def test_amounts_with_the_digits_of_a_date_stay_numbers(run):
    tidy = run("x,y\n20240131.12,1\n20240132.12,3\n20240134.12,7\n", "y ~ x")
    assert_allclose(tidy.estimate[1], 2, rtol=1e-7)
