"""The columns of every table that people read: their headings, and their figures with units."""

from collections.abc import Callable, Sequence
from typing import Any

from bench_runner.core import units
from bench_runner.core.columns import COLUMNS, added_columns
from bench_runner.core.row import Row
from bench_runner.report.console import Field
from bench_runner.report.text import setting_text, short_key
from bench_runner.store.differences import MAIN_SETTINGS, setting, settings_of, varying_keys
from bench_runner.store.selection import value_of
from bench_runner.timing.verdict import says_nothing


def figure(heading: str, column: str, spell: Callable[[Any], str]) -> Field:
    return Field(heading, lambda row: "" if row[column] is None else spell(row[column]), column=column)


def half_width(row: Row) -> str:
    if row["time_low_s"] is None:
        return ""
    if says_nothing(row["time_low_s"], row["time_high_s"]):
        return "inconclusive"
    share = (row["time_high_s"] - row["time_low_s"]) / 2 / row["time_s"]
    return f"±{share:.1%}" if share < 0.0995 else f"±{share:.0%}"


def interval_text(low: float, high: float, digits: int) -> str:
    """Of a ratio. Of a very wide one, only an end that keeps it clear of 1."""
    if not says_nothing(low, high):
        return f"{low:.{digits}f}-{high:.{digits}f}"
    return f"at least {low:.{digits}f}" if low > 1 else f"at most {high:.{digits}f}" if high < 1 else "too noisy"


def speedup_text(row: Row) -> str:
    if row["speedup"] is None:
        return ""
    interval = f" ({interval_text(row['speedup_low'], row['speedup_high'], 2)})" if row["speedup_low"] else ""
    return f"{row['speedup']:.2f}x{interval}"


def quality_text(row: Row) -> str:
    """Of a lossy setting, by the measure that it was judged by."""
    if row["cosine_similarity"] is None:
        return ""
    limits = row["config"]["verify"]
    asked = [name for name in ("min_agreement", "min_snr_db", "min_cosine") if limits.get(name)]
    has_labels = row["label_agreement"] is not None and row["config"]["model"].get("task") != "generic"
    if (asked[:1] == ["min_agreement"] and row["label_agreement"] is not None) or (has_labels and not asked):
        return f"{row['label_agreement']:.1%} agree"
    if row["snr_db"] is not None and (asked[:1] == ["min_snr_db"] or (not asked and row["realtime_factor"])):
        return f"SNR {row['snr_db']:.1f} dB"
    return f"cosine {row['cosine_similarity']:.4f}"


def commit_text(row: Row) -> str:
    return (row["git_commit"] or "")[:7] + " (edited)" * bool(row["git_dirty"])


def telling_host_bytes(row: Row) -> int | None:
    """Where the peak alone would mislead: it leaves out a track, a loader, and all that is not on the GPU."""
    has_more = row["track_s"] or row["data_items"] or row["loader_startup_s"] or row["device_uuid"]
    return (row["host_memory_bytes"] or row["resident_memory_bytes"]) if has_more else None


def _epoch_text(row: Row) -> str:
    return (
        ""
        if row["epoch_s"] is None
        else units.seconds(row["epoch_s"]) + " (projected)" * (row["epoch_kind"] == "projected")
    )


FIGURES = (
    figure("time", "time_s", units.seconds),
    Field("95%", half_width),
    figure("forward", "forward_s", units.seconds),
    figure("backward", "backward_s", units.seconds),
    figure("update", "optimizer_s", units.seconds),
    figure("other", "other_s", units.seconds),
    figure("first token", "first_token_s", units.seconds),
    figure("next token", "next_token_s", units.seconds),
    figure("tokens/s", "tokens_per_s", units.rate),
    figure("items/s", "throughput", units.rate),
    figure("real time", "realtime_factor", lambda factor: units.rate(factor) + "x"),
    figure("memory", "peak_memory_bytes", units.size),
    figure("step", "step_memory_bytes", units.size),
    Field(
        "host", lambda row: units.size(host) if (host := telling_host_bytes(row)) else "", column="host_memory_bytes"
    ),
    figure("its loader", "loader_memory_bytes", units.size),
    figure("limit", "time_margin_s", lambda s: f"{'met' if s >= 0 else 'missed'} by {units.seconds(abs(s))}"),
    figure("compile", "compile_s", units.seconds),
    figure("scaling", "scaling_efficiency", "{:.0%}".format),
    figure("loss", "loss", "{:.4g}".format),
    figure("SDR", "sdr_db", "{:.2f} dB".format),
    figure("top-1", "top1_accuracy", "{:.2%}".format),
    figure("mIoU", "miou", "{:.2%}".format),
    figure("quantized", "quantized_size_bytes", units.size),
)
STAGE_FIGURES = tuple(
    figure(heading, f"{stage}_s", units.seconds)
    for heading, stage in (
        ("data wait", "data_wait"),
        ("transfer",) * 2,
        ("augment",) * 2,
        ("forward",) * 2,
        ("backward",) * 2,
        ("update", "optimizer"),
    )
)
LOADER_FIGURES = (
    *(figure(stage, f"{stage}_s", units.seconds) for stage in ("read", "transform", "collate")),
    figure("start-up", "loader_startup_s", units.seconds),
    figure("alone", "loader_s", units.seconds),
    figure("overhead", "loader_overhead", "{:.0%}".format),
    Field("epoch", _epoch_text, column="epoch_s"),
)
RUNTIME_FIGURES = (
    figure("computes in", "layers_by_type", lambda types: ", ".join(f"{n} {name}" for name, n in types.items())),
    figure("kept in float", "float_layers", lambda layers: str(len(layers) or "")),
    figure("in runtime", "runtime_share", "{:.0%}".format),
    figure("export", "export_s", units.seconds),
    figure("quantize", "quantize_s", units.seconds),
)
SPEEDUP_FIGURES = (
    Field("speed-up (99%)", speedup_text, column="speedup"),
    figure("verdict", "verdict", str),
    figure("time saved", "improvement_percent", "{:.1f}%".format),
    figure("memory saved", "memory_saved_bytes", units.size),
    figure("error", "relative_error", "{:.1e}".format),
    Field("quality", quality_text),
    figure("check", "verification", str),
    figure("pays after", "break_even_steps", "{:,} steps".format),
)


def setting_fields(varying: Sequence[str]) -> list[Field]:
    def field(key: str) -> Field:
        def text(row: Row) -> str:
            return "" if (value := setting(row, key)) is None else setting_text(value)

        return Field(short_key(key), text, is_number=key in ("batch_size", "chunk_size"))

    return [Field("signature", lambda row: row["signature"], False), *map(field, varying)]


def column_field(key: str, rows: Sequence[Row] = ()) -> Field:
    """Any column or config key, under its own name and in the unit that its name gives."""
    column = COLUMNS.get(key) or added_columns(rows).get(key)
    is_number = column is not None and column.kind in ("int", "float")

    def text(row: Row) -> str:
        if (value := value_of(row, key)) is None:
            return ""
        if key in ("flops", "flops_per_s") and row["flops_partial"]:
            return f"at least {value:,.0f}"
        if is_number and key.endswith("_bytes"):
            return units.size(value)
        if is_number and key.endswith("_s") and not key.endswith("per_s"):
            return "-" * (value < 0) + units.seconds(abs(value))
        if isinstance(value, float):
            return f"{value:,.0f}" if abs(value) >= 1e4 else f"{value:.4g}"
        return " ".join(setting_text(value).split())

    return Field(key, text, is_number, key if column else None)


def added_fields(rows: Sequence[Row]) -> list[Field]:
    """The columns that plug-ins gave these rows."""
    return [column_field(name, rows) for name in added_columns(rows)]


def all_fields(rows: Sequence[Row]) -> list[Field]:
    """For one table of rows of any kind. Within a row, the keys of other benchmarks are empty."""
    signature, *settings = setting_fields(list(dict.fromkeys([*MAIN_SETTINGS, *varying_keys(rows)])))
    benchmark, status, device, bottleneck = map(column_field, ("benchmark", "status", "device_name", "bottleneck"))
    start = [signature, settings[0], benchmark, *settings[1:], status]
    return [
        *start,
        *FIGURES,
        *added_fields(rows),
        *SPEEDUP_FIGURES,
        *RUNTIME_FIGURES,
        *STAGE_FIGURES[:3],
        *LOADER_FIGURES,
        bottleneck,
        device,
        Field("commit", commit_text, False, "git_commit"),
    ]


def describe_row(row: Row, varying: Sequence[str]) -> str:
    settings = settings_of(row)
    words = [
        f"{key}={setting_text(settings[key])}" for key in varying if key != "model" and settings.get(key) is not None
    ]
    return " ".join([row["signature"], row["model"], *words, row["benchmark"]])
