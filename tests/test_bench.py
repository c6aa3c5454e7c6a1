import copy
import json

from typer.testing import CliRunner

from jaxols import cli, hardware


def test_a_report_and_its_overlay_with_one_from_another_machine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hardware, "QUICK_SHAPES", [(10, 30, 1)])
    monkeypatch.setattr(hardware, "_COPY_BYTES", 2**20)
    printed = CliRunner().invoke(cli.app, ["bench", "--quick", "--out", "here.json"], catch_exceptions=False).output
    report = json.loads((tmp_path / "here.json").read_text())
    assert "tpu: absent" in printed
    single, double = (case for case in report["cases"] if case["backend"] == "cpu")
    assert 4 < single["digits"] < 8 < 12 < double["digits"]
    assert double["gb_per_s"] == 10 * 30 * 2 * 8 / double["steady_s"] / 1e9

    made_up = copy.deepcopy(report) | {
        "devices": {"cpu": "a", "gpu": "b $^$", "tpu": None},
        "copy_gb_per_s": {"cpu": 1, "gpu": 9},
    }
    made_up["cases"] = [
        double | {"backend": backend, "fits": fits, "steady_s": time, "from_host_s": time + (backend == "gpu") * 9}
        for backend, times in {"cpu": (2, 1, 3, 9), "gpu": (1, 2, 2, 2)}.items()
        for fits, time in zip((1, 10, 100, 1000), times, strict=True)
    ]
    (tmp_path / "there.json").write_text(json.dumps(made_up))
    both = CliRunner().invoke(
        cli.app, ["bench", "here.json", "there.json", "--plot", "both.png"], catch_exceptions=False
    )
    assert "beats the CPU from 100 fits with the data on it, and at no size tried with the transfer" in both.output
    assert (tmp_path / "both.png").stat().st_size > 5000


def test_a_report_of_format_1_opens_whole(tmp_path):
    (tmp_path / "saved.json").write_text(
        """{"format": 1, "versions": {"jaxols": "0.2.0", "jax": "0.12.2"},
        "devices": {"cpu": "x86_64, 2 cores", "gpu": null, "tpu": null}, "copy_gb_per_s": {"cpu": 19.997},
        "cases": [{"backend": "cpu", "dtype": "float32", "fits": 10, "rows": 100, "columns": 4, "first_s": 0.64065,
        "steady_s": 0.00036039, "from_host_s": 0.0008411, "fits_per_s": 27748.1, "gb_per_s": 0.055496,
        "share_of_copy": 0.0027752, "digits": 6.1643, "speedup": 1.0}]}"""
    )
    printed = CliRunner().invoke(cli.app, ["bench", str(tmp_path / "saved.json")], catch_exceptions=False).output
    assert "cpu: x86_64, 2 cores; a copy moves 20 GB/s" in printed
    assert "cpu float32 10 100 4 0.64 0.36 27,748 0.1 0% 0.84 1.0 6.2" in " ".join(printed.split())
