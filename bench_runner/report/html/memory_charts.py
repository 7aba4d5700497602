"""Where the memory goes."""

from collections.abc import Iterator

from bench_runner.core import units
from bench_runner.core.memory_parts import PARTS
from bench_runner.report.html import figure
from bench_runner.report.html.figure import Chart, Panel, axis, bars, left_out, rows_axis, text

_MOST_BY_MODULE = 2


def parts(panel: Panel) -> Iterator[Chart]:
    known = [row for row in panel.rows if row["memory_parts"]]
    known.sort(key=lambda row: -row["peak_memory_bytes"])
    if not (rows := known[: figure.MOST_BARS]):
        return
    unit, scale = figure.size_unit(rows[0]["peak_memory_bytes"])
    traces = []
    for part, colour in zip(PARTS, figure.COLOURS, strict=True):
        if any(sizes := [row["memory_parts"].get(part, 0) for row in rows]):
            hovers = [
                panel.hover(row, f"{part}: {units.size(size)}", f"the host: {units.size(row['host_memory_bytes'])}")
                for row, size in zip(rows, sizes, strict=True)
            ]
            traces.append(bars([size * scale for size in sizes], hovers, colour) | {"name": part})
    layout = rows_axis(list(map(panel.label, rows))) | {"xaxis": axis(f"at the peak ({unit})"), "barmode": "stack"}
    yield Chart(traces, layout | {"showlegend": True}, left_out(len(rows), len(known), "{} largest"))

    for row in [row for row in rows if row["activations_by_module"]][:_MOST_BY_MODULE]:
        names = sorted(modules := row["activations_by_module"], key=modules.get, reverse=True)
        sizes = [modules[name] for name in names]
        unit, scale = figure.size_unit(sizes[0])
        colour = figure.COLOURS[PARTS.index("activations")]
        trace = bars([size * scale for size in sizes], [text(units.size(size)) for size in sizes], colour)
        layout = rows_axis(names) | {"xaxis": axis(f"activations at the peak ({unit})"), "showlegend": False}
        yield Chart([trace], layout, f"{row['signature']} {panel.label(row)}")
