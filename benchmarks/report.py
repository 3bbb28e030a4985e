"""Turns results into Markdown tables, a chart and the README's headline."""

import statistics
import textwrap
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
# Each one's heading, and what a member is called.
_GROUPS = {
    "models": ("Models", "model"),
    "dumps": ("Dumps", "dumped graph"),
    "training": ("Training steps", "training step"),
    "others": ("Other models", "other model"),
    "grouped": ("Nets of grouped convolutions", "net of grouped convolutions"),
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


def _filled(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A table without the columns that hold no figure."""
    kept = [n for n in range(len(header)) if any(row[n] != "-" for row in rows)]
    return _table([header[n] for n in kept], ([row[n] for n in kept] for row in rows))


def _speed(records: dict[str, Record]) -> str:
    def row(name: str, record: Record) -> list[str]:
        times = [_time(record, who) for who in _CONTESTANTS]
        share = record.get("share_of_peak")
        return [name, *times, f"**{speedup(record):.2f}**", f"{share:.0%}" if share else "-"]

    header = ["Median ms", *_CONTESTANTS.values(), "Best peer / fxkiln", "Of FMA peak"]
    return _filled(header, [row(name, record) for name, record in records.items()])


def _geomean(records: dict[str, Record]) -> str:
    return f"{statistics.geometric_mean(map(speedup, records.values())):.2f}"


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
    return _filled(header, rows)


def _listed(words: Iterable[str]) -> str:
    *most, last = words
    return f"{', '.join(most)} and {last}" if most else last


def _records(results: Results) -> list[Record]:
    return [record for group in results.values() for record in group.values()]


def _hardware(results: Results) -> str:
    conditions = _records(results)[0]["conditions"]
    cores = f"{conditions['cores']} core{'s' * (conditions['cores'] > 1)}"
    return f"{cores} ({conditions['processor']}, {conditions['vectors']})"


def _conditions(results: Results) -> str:
    records = _records(results)
    versions = _listed(f"{name} {version}" for name, version in records[0]["conditions"]["versions"].items())
    dates = _listed(sorted({record["date"] for record in records}))
    return _wrapped(f"Measured on {_hardware(results)}, on {dates}, with {versions}.")


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 120, break_on_hyphens=False)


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
    parts = [_conditions(results)]
    for group, (title, _) in _GROUPS.items():
        if records := results.get(group):
            notes = f"Geometric mean: **{_geomean(records)}**."
            if narrowed := [
                f"`{name}`" for name, record in records.items() if record.get("peers_only_in_f32")
            ]:
                notes += f" The peers ran {_listed(narrowed)} only in f32 (`--f32-peers`)."
            parts += [f"### {title}", _speed(records), _wrapped(notes)]
    if measured := _races(results):
        parts += ["### Compile time and memory", _costs(measured)]
    if probes := {name: record["figures"] for name, record in results["probes"].items()}:
        parts += ["### Single properties", *_probes(probes)]
    return "\n\n".join(parts)


def _races(results: Results) -> dict[str, Record]:
    return {name: record for group in _GROUPS for name, record in results.get(group, {}).items()}


def headline(results: Results) -> str:
    races = _races(results)
    peers = [name for who, name in _CONTESTANTS.items() if any(who in r["seconds"] for r in races.values())]
    means = [
        f"{_geomean(records)} times as fast on {len(records)} {noun}{'s' * (len(records) > 1)}"
        for group, (_, noun) in _GROUPS.items()
        if (records := results.get(group))
    ]
    return _wrapped(
        f"On {_hardware(results)}, against the fastest of {_listed(peers[1:])} that runs each workload, "
        f"fxkiln is by the geometric mean {_listed(means)}."
    )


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


def narrowed_table(results: Results) -> str:
    """Each contestant's time and loss, in its fastest setting."""
    records = {name: record for group in results.values() for name, record in group.items()}

    def cell(record: Record, who: str) -> str:
        return _time(record, who) + (f" ({record['loss'][who]:.2g})" if who in record["loss"] else "")

    rows = [
        [name, *(cell(record, who) for who in _CONTESTANTS), f"**{speedup(record):.2f}**"]
        for name, record in records.items()
    ]
    table = _filled(["Median ms (loss)", *_CONTESTANTS.values(), "Best peer / fxkiln"], rows)
    return "\n\n".join([_conditions(results), table, f"Geometric mean: **{_geomean(records)}**."])


def _write_between_marks(page: Path, text: str, start: str = _START) -> None:
    before, _, rest = page.read_text().partition(start)
    page.write_text(f"{before}{start}\n\n{text}\n\n{_END}{rest.partition(_END)[2]}")


def write_narrowed(results: Results, precision: str, root: Path) -> None:
    page, start = root / "docs" / "precision.md", _START.replace(" -->", f" --precision {precision} -->")
    if start not in page.read_text():
        raise SystemExit(f"{page} has no table for {precision}")
    _write_between_marks(page, narrowed_table(results), start)


def write_docs(results: Results, root: Path) -> None:
    _write_between_marks(root / "docs" / "performance.md", tables(results))
    if races := _races(results):
        _write_between_marks(root / "README.md", headline(results))
        _chart(races, root / "docs" / "speed.svg")
