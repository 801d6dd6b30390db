"""One table and one chart of every side-by-side figure. A later run of a part replaces its earlier figures."""

import json
from dataclasses import asdict
from html import escape
from pathlib import Path

import public_data
from common import Comparison, print_table, spread

UNITS = "tokens/s", "pairs/min", "steps/min", "GFLOP/s", "ms", "MB"
LINE, LABELS, UNIT = 18, 560, 60  # pixels: of a bar's row, before the bars, and of the peer's own speed


def add(folder: Path, rows: list[Comparison]) -> None:
    with (folder / "figures.jsonl").open("a") as file:
        file.writelines(json.dumps(asdict(row)) + "\n" for row in rows)


def show(folder: Path, chart: Path | None) -> None:
    saved = (Comparison(**line) for line in public_data.read(folder / "figures.jsonl"))
    latest = {(row.work, _model(row), row.unit): row for row in saved}
    memory = {key[:2]: latest.pop(key) for key, row in list(latest.items()) if row.unit == "MB" and row.theirs}
    if not (rows := sorted(latest.values(), key=lambda row: ("llama" in row.peer, UNITS.index(row.unit), row.work))):
        return
    table = [["Work", "Model", "Unit", "Tutelage", "Peer", "Its figure", "Ratio", "Peak MB, ours and its"]]
    for row in rows:
        peer = [row.peer, spread(row.theirs), f"{row.ratio:.2f}"] if row.theirs else [""] * 3
        peak = memory.get((row.work, _model(row)))
        peaks = f"{max(peak.ours):,.0f} and {max(peak.theirs):,.0f}" if peak else ""
        table.append([row.work, _model(row), row.unit, spread(row.ours), *peer, peaks])
    print_table("Beside the peers", table)
    if chart:
        chart.write_text(_chart([row for row in rows if row.unit.endswith(("tokens/s", "/min"))]))


def _model(row: Comparison) -> str:
    name = Path(row.model).name.removeprefix("SmolLM2-").removesuffix("-Instruct")
    return f"{name} {row.quant.upper()}".strip()


def _chart(rows: list[Comparison]) -> str:
    width, height = round(LABELS + UNIT * max(row.ratio for row in rows) + 50), LINE * (len(rows) + 2)
    marks = [f'<rect width="{width}" height="{height}" fill="white"/>']
    for line, row in enumerate(rows, 1):
        y, end, label = LINE * line, round(UNIT * row.ratio), escape(f"{row.work}: {_model(row)} over {row.peer}")
        marks += [
            f'<text x="{LABELS - 6}" y="{y + 13}" text-anchor="end">{label}</text>',
            f'<rect x="{LABELS}" y="{y + 2}" width="{end}" height="{LINE - 4}" fill="#3b75af"/>',
            f'<text x="{LABELS + end + 4}" y="{y + 13}">{row.ratio:.1f}x</text>',
        ]
    for times in 1, 2:
        x = LABELS + UNIT * times
        marks.append(f'<path d="M{x} {LINE}V{height - LINE}" stroke="#c33" stroke-dasharray="3"/>')
        marks.append(f'<text x="{x}" y="{LINE - 4}" text-anchor="middle">{times}x</text>')
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" style="font: 11px sans-serif">'
    return "\n".join([head, *marks, "</svg>\n"])
