"""One table and one chart of every side-by-side figure. A later run of a part replaces its earlier figures."""

import json
import math
from dataclasses import asdict
from pathlib import Path

import leather
import public_data
from common import Comparison, print_table, spread

UNITS = "tokens/s", "pairs/min", "steps/min", "GFLOP/s", "ms", "MB"


def add(folder: Path, rows: list[Comparison]) -> None:
    with (folder / "figures.jsonl").open("a") as file:
        file.writelines(json.dumps(asdict(row)) + "\n" for row in rows)


def show(folder: Path, chart: Path | None) -> None:
    saved = (Comparison(**line) for line in public_data.read(folder / "figures.jsonl"))
    latest = {(row.work, _model(row), row.unit): row for row in saved}
    memory = {key[:2]: latest.pop(key) for key, row in list(latest.items()) if row.unit == "MB" and row.theirs}
    if not (
        rows := sorted(
            latest.values(),
            key=lambda row: (row.peer.startswith(("llama", "OpenVINO")), UNITS.index(row.unit), row.work),
        )
    ):
        return
    table = [["Work", "Model", "Unit", "Tutelage", "Peer", "Its figure", "Ratio", "Peak MB, ours and its"]]
    for row in rows:
        peer = [row.peer, spread(row.theirs), f"{row.ratio:.2f}"] if row.theirs else [""] * 3
        peak = memory.get((row.work, _model(row)))
        peaks = f"{max(peak.ours):,.0f} and {max(peak.theirs):,.0f}" if peak else ""
        table.append([row.work, _model(row), row.unit, spread(row.ours), *peer, peaks])
    print_table("Beside the peers", table)
    if chart:
        _draw(chart, [row for row in rows if row.unit.endswith(("tokens/s", "/min"))])


def _model(row: Comparison) -> str:
    name = Path(row.model).name.removeprefix("SmolLM2-").removesuffix("-Instruct")
    return f"{name} {row.quant.upper()}".strip()


def _draw(path: Path, rows: list[Comparison]) -> None:
    bars = [(row.ratio, f"{row.work}: {_model(row)} over {row.peer}, {row.ratio:.2f}x") for row in rows]
    leather.theme.label_color, leather.theme.tick_font_family = "#222", "sans-serif"
    chart, top = leather.Chart(), math.ceil(max(row.ratio for row in rows))
    chart.add_x_scale(0, top)
    chart.add_x_axis(ticks=list(range(top + 1)), tick_formatter=lambda value, *_: f"{value}x")
    chart.add_bars(bars, fill_color="#3b75af")
    chart.to_svg(str(path), width=1300, height=160 + 24 * len(rows))
