"""Turns results into Markdown tables and a chart."""

import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

Record = dict[str, Any]
Results = dict[str, dict[str, Record]]

_CONTESTANTS = {
    "fxkiln": "fxkiln",
    "eager": "eager",
    "inductor": "Inductor",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "iree": "stock IREE",
}
_START, _END = "<!-- written by benchmarks/run.py -->", "<!-- end of what benchmarks/run.py writes -->"


def best_peer(record: Record) -> str | None:
    return min(
        (name for name in record["seconds"] if name != "fxkiln"), key=record["seconds"].get, default=None
    )


def speedup(record: Record) -> float:
    return float(record["seconds"].get(best_peer(record), "nan")) / record["seconds"]["fxkiln"]


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _number(value: float | None, scale: float = 1.0) -> str:
    return "-" if value is None else f"{value * scale:,.{0 if value * scale >= 100 else 1}f}"


def _time(record: Record, who: str) -> str:
    if who in record["seconds"]:
        return _number(record["seconds"][who], 1e3)
    if who in record.get("seconds_when_wrong", ()):
        return f"{_number(record['seconds_when_wrong'][who], 1e3)}, wrong"
    return "fails" if any(label.split()[0] == who for label in record.get("problems", ())) else "-"


def _speed(records: dict[str, Record], contestants: Sequence[str]) -> str:
    def row(name: str, record: Record) -> list[str]:
        times = [_time(record, who) for who in contestants]
        share = record.get("share_of_peak")
        return [name, *times, f"**{speedup(record):.2f}**", f"{share:.0%}" if share else "-"]

    header = ["Median ms", *(_CONTESTANTS[who] for who in contestants), "Best peer / fxkiln", "Of FMA peak"]
    return _table(header, (row(name, record) for name, record in records.items()))


def _geomean(label: str, records: dict[str, Record]) -> str:
    return (
        f"Geometric mean over {label}: **{statistics.geometric_mean(map(speedup, records.values())):.2f}**."
    )


def _costs(records: dict[str, Record]) -> str:
    header = ["", "Compile s, fxkiln", "Compile s, Inductor", "Peak MiB, fxkiln", "Peak MiB, eager"]
    rows = [
        [
            name,
            *(_number(record.get("compile_seconds", {}).get(who)) for who in ("fxkiln", "inductor")),
            *(_number(record["peak_bytes"][who], 2**-20) for who in ("fxkiln", "eager")),
        ]
        for name, record in records.items()
    ]
    return _table(header, rows)


def _rates(rates: Sequence[float], peaks: Sequence[float]) -> str:
    shares = [f" ({rate / peak:.0%})" * (rates != peaks) for rate, peak in zip(rates, peaks, strict=True)]
    return " / ".join(f"{rate / 1e9:.0f}{share}" for rate, share in zip(rates, shares, strict=True))


def _probes(probes: dict[str, Record]) -> list[str]:
    parts = []
    if shapes := probes.get("matmuls"):
        kinds = list(next(iter(shapes.values())))
        rows = [
            [shape, *(_rates(rates[kind], rates["FMA peak"]) for kind in kinds)]
            for shape, rates in shapes.items()
        ]
        parts.append(_table(["GFLOP/s at M x K x N: median call / fastest call", *kinds], rows))
    lines = []
    if times := probes.get("decoding"):
        listed = ", ".join(
            f"{_CONTESTANTS.get(who, who)} {seconds * 1e3:.1f}" for who, seconds in times.items()
        )
        lines.append(
            f"- Decoding with a 135M-parameter Llama, in ms a token: {listed}. "
            f"Best peer / fxkiln: **{speedup({'seconds': times}):.2f}**."
        )
    if times := probes.get("dynamic_sizes"):
        ratio = times["dynamic"] / times["static"]
        lines.append(
            f"- MiniLM-L6 compiled for any batch and length takes {ratio:.2f} times the static module's time."
        )
    if growth := probes.get("growth"):
        compiles = " and ".join(f"{s:.1f} s with {n} layers" for n, s in growth["compile_seconds"].items())
        sizes = " and ".join(
            f"{b / 2**20:.1f} MiB at {n} tokens" for n, b in growth["workspace_bytes"].items()
        )
        lines += [f"- A Llama compiles in {compiles}.", f"- A transformer layer's workspace is {sizes}."]
    if shares := probes.get("guards"):
        lines.append(f"- Index guards take {' and '.join(f'{s:.3%} of {n}' for n, s in shares.items())}.")
    return [*parts, *(["\n".join(lines)] if lines else [])]


def tables(results: Results) -> str:
    suite, everyone = results["models"] | results["dumps"], list(_CONTESTANTS)
    parts = []
    if suite:
        means = [_geomean("all of these", suite)]
        means += (
            [_geomean("the models alone", results["models"])]
            if results["models"] and results["dumps"]
            else []
        )
        parts += ["### The suite", _speed(suite, everyone), " ".join(means)]
    if others := results["others"]:
        parts += ["### Outside the suite", _speed(others, everyone), _geomean("these", others)]
    if results["training"]:
        parts += ["### Training steps", _speed(results["training"], everyone[:3])]
    if measured := suite | others | results["training"]:
        parts += ["### Compile time and memory", _costs(measured)]
    if results["probes"]:
        parts += ["### Single properties", *_probes(results["probes"])]
    return "\n\n".join(parts)


def _chart(records: dict[str, Record], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "fxkiln", "font.family": "sans-serif"}):
        figure = Figure(figsize=(7.5, 0.9 + 0.3 * len(records)), layout="constrained")
        axes = figure.subplots()
        bars = axes.barh(list(records), [speedup(record) for record in records.values()], color="#c4552d")
        labels = [f"{speedup(r):.2f}x {_CONTESTANTS.get(best_peer(r) or '', '')}" for r in records.values()]
        axes.bar_label(bars, labels, padding=4)
        axes.axvline(1, color="#333333", linewidth=1)
        axes.set(xlabel="Speed over the fastest peer", xlim=(0, 1.35 * max(map(speedup, records.values()))))
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def write_docs(results: Results, docs: Path) -> None:
    page = docs / "performance.md"
    before, _, rest = page.read_text().partition(_START)
    page.write_text(f"{before}{_START}\n\n{tables(results)}\n\n{_END}{rest.partition(_END)[2]}")
    _chart(results["models"] | results["dumps"] | results["training"], docs / "speed.svg")
