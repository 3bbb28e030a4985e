"""benchmarks/report.py, on made-up results."""

import shutil
from pathlib import Path

import pytest
import report

ROOT = Path(__file__).parents[2]
CONDITIONS = {"processor": "Test CPU", "vectors": "AVX2", "cores": 2, "versions": {"PyTorch": "2.13.0"}}


def record(seconds, **rest):
    peaks = {"fxkiln": 1 << 20, "eager": 2 << 20}
    return {"seconds": seconds, "peak_bytes": peaks, "conditions": CONDITIONS, "date": "2000-01-01", **rest}


RESULTS = {
    "models": {
        "one": record({"fxkiln": 0.001, "eager": 0.009, "openvino": 0.004}, compile_seconds={"fxkiln": 3}),
        "two": record({"fxkiln": 0.002, "eager": 0.002}, problems={"openvino": "it cannot"}),
    },
    "training": {"step": record({"fxkiln": 0.2, "eager": 0.1})},
    "dumps": {"half.txt": record({"fxkiln": 1, "eager": 3}, peers_only_in_f32=True)},
    "others": {},
    "probes": {},
}


def test_tables_hold_what_was_measured_and_its_conditions():
    text = report.tables(RESULTS)
    assert "Measured on 2 cores (Test CPU, AVX2), on 2000-01-01, with PyTorch 2.13.0." in text
    assert "| one | 1.0 | 9.0 | 4.0 | **4.00** |\n| two | 2.0 | 2.0 | fails | **1.00** |" in text
    assert "The peers ran `half.txt` only in f32" in text
    assert "Inductor" not in text


def test_the_docs_take_the_figures_and_keep_the_rest(tmp_path):
    pytest.importorskip("matplotlib")
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    shutil.copy(ROOT / "README.md", tmp_path)
    for _ in range(2):
        report.write_docs(RESULTS, tmp_path)
    readme = " ".join((tmp_path / "README.md").read_text().split())
    assert readme.count("2.00 times as fast on 2 models") == 1
    assert "0.50 times as fast on 1 training step" in readme
    assert "## Limits" in readme
    page = (tmp_path / "docs/performance.md").read_text()
    assert page.count(report.tables(RESULTS)) == page.count("## Measuring") == 1
    assert "4.00x OpenVINO" in (tmp_path / "docs/speed.svg").read_text()
