"""Charts of where the memory goes: the parts of each peak, and the activations by module."""

from collections.abc import Iterator, Sequence

from bench_runner.core import units
from bench_runner.core.memory_parts import PARTS
from bench_runner.core.row import Row
from bench_runner.report.html import figure
from bench_runner.report.html.figure import Chart, Panel, axis, bars, escaped, left_out, rows_axis


def parts(panel: Panel) -> Iterator[Chart]:
    with_parts = sorted((row for row in panel.rows if row["memory_parts"]), key=_peak_bytes, reverse=True)
    rows = with_parts[: figure.MAX_BARS]
    if not rows:
        return
    yield _parts_chart(panel, rows, caption=left_out(len(rows), len(with_parts), "{} largest"))
    largest_with_modules = next((row for row in rows if row["activations_by_module"]), None)
    if largest_with_modules:
        yield _activations_chart(panel, largest_with_modules)


def _peak_bytes(row: Row) -> int:
    return row["peak_memory_bytes"] or 0


def _parts_chart(panel: Panel, rows: Sequence[Row], caption: str) -> Chart:
    unit, scale = figure.size_unit(max(map(_peak_bytes, rows)))
    traces = []
    for part, colour in zip(PARTS, figure.COLOURS, strict=True):
        sizes = [(row["memory_parts"] or {}).get(part, 0) for row in rows]
        if any(sizes):
            hovers = [
                panel.hover(row, f"{part}: {units.size(size)}", _host_text(row))
                for row, size in zip(rows, sizes, strict=True)
            ]
            traces.append(bars([size * scale for size in sizes], hovers, colour, name=part))
    layout = rows_axis([panel.label(row) for row in rows])
    layout |= {"xaxis": axis(f"at the peak ({unit})"), "barmode": "stack", "showlegend": True}
    return Chart(traces, layout, caption)


def _host_text(row: Row) -> str:
    if row["host_memory_bytes"] is None:
        return ""
    return f"the host: {units.size(row['host_memory_bytes'])}"


def _activations_chart(panel: Panel, row: Row) -> Chart:
    by_module = row["activations_by_module"] or {}
    modules = sorted(by_module, key=lambda module: by_module[module], reverse=True)
    sizes = [by_module[module] for module in modules]
    unit, scale = figure.size_unit(max(sizes))
    trace = bars(
        lengths=[size * scale for size in sizes],
        hovers=[escaped(units.size(size)) for size in sizes],
        colour=figure.COLOURS[PARTS.index("activations")],
    )
    layout = rows_axis(modules) | {"xaxis": axis(f"activations at the peak ({unit})"), "showlegend": False}
    return Chart(
        [trace], layout, f"In the largest peak: {row['signature']} {panel.label(row)}", subject="Activations by module"
    )
