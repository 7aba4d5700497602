"""The columns of every table that people read: their headings, and their figures with units."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from bench_runner.core import units
from bench_runner.core.columns import COLUMNS, added_columns
from bench_runner.core.row import Row, SizeFigures
from bench_runner.report.console import Field
from bench_runner.report.text import setting_text, short_key
from bench_runner.store.conditions import column_or_key
from bench_runner.store.differences import MAIN_SETTINGS, setting, settings_of, varying_keys
from bench_runner.timing.verdict import says_nothing
from bench_runner.verify.checks.agreement import agreement_of
from bench_runner.verify.texts import describe_texts


def figure(heading: str, column: str, spell: Callable[[Any], str]) -> Field[Mapping[str, Any]]:
    """The field that shows one column as `spell` writes it, and nothing for a null."""

    def text(line: Mapping[str, Any]) -> str:
        return "" if line[column] is None else spell(line[column])

    return Field(heading, text, column=column)


def half_width(row: Row) -> str:
    """Half of the time's 95% interval, as a share of the time."""
    low = row["time_low_s"]
    high = row["time_high_s"]
    if low is None or high is None:
        return ""
    if says_nothing(low, high):
        return "inconclusive"
    share = (high - low) / 2 / row["time_s"]
    return f"±{share:.1%}" if share < 0.0995 else f"±{share:.0%}"


def interval_text(low: float, high: float, digits: int) -> str:
    """A ratio's interval. Of a very wide one, only an end that keeps it clear of 1 is given."""
    if not says_nothing(low, high):
        return f"{low:.{digits}f}-{high:.{digits}f}"
    if low > 1:
        return f"at least {low:.{digits}f}"
    if high < 1:
        return f"at most {high:.{digits}f}"
    return "too noisy"


def speedup_text(row: Mapping[str, Any]) -> str:
    """The speed-up and its interval, of a row or of anything else with those three columns."""
    if row["speedup"] is None:
        return ""
    text = f"{row['speedup']:.2f}x"
    if row["speedup_low"]:
        text += f" ({interval_text(row['speedup_low'], row['speedup_high'], digits=2)})"
    return text


def _curve_text(row: Row) -> str:
    steps = row.get("verified_steps")
    if not steps:
        return ""
    if not row["curve_deviation"]:
        return f"exact in {steps}"
    return f"{row['curve_deviation']:.1e} in {steps}"


def curve_evidence(row: Row) -> str:
    """Returns a sentence on a row whose loss curve held."""
    batches = "synthetic batches" if row["curve_data"] == "noise" else f"batches of {row['curve_data']}"
    covered = f"Over {units.counted(row['verified_steps'] or 0, 'step')} on {batches}"
    if not row["curve_deviation"]:
        return f"{covered}, its loss is the baseline's in each."
    return (
        f"{covered}, its loss curve holds: it deviates by {row['curve_deviation']:.1e}, "
        f"and the baseline's from itself by {row['curve_spread']:.1e}."
    )


def quality_text(row: Row) -> str:
    """The quality of a lossy setting, by the measure that it was judged by."""
    if row.get("text_agreement") is not None:
        return describe_texts(row)
    if row["cosine_similarity"] is None:
        return ""
    limits = row["config"]["verify"]
    limit = next((name for name in ("min_agreement", "min_snr_db", "min_cosine") if limits.get(name)), None)
    if limit is None:
        by_labels = row["config"]["model"].get("task") != "generic"
        by_snr = bool(row["realtime_factor"])
    else:
        by_labels = limit == "min_agreement"
        by_snr = limit == "min_snr_db"

    agreement = agreement_of(row)
    if agreement and agreement.things != "labels" and limit in (None, "min_agreement"):
        return str(agreement)
    if by_labels and row["label_agreement"] is not None:
        return f"{row['label_agreement']:.1%} agree"
    if by_snr and row["snr_db"] is not None:
        return f"SNR {row['snr_db']:.1f} dB"
    return f"cosine {row['cosine_similarity']:.4f}"


def size_range_text(sizes: SizeFigures) -> str:
    if sizes["from_size"] == sizes["to_size"]:
        return f"{sizes['from_size']:,}"
    return f"{sizes['from_size']:,}-{sizes['to_size']:,}"


def _speedup_by_size_text(row: Row) -> str:
    paired = [sizes for sizes in row["by_size"] or () if sizes["speedup"]]
    return "; ".join(f"{size_range_text(sizes)}: {sizes['speedup']:.2f}x" for sizes in paired)


def break_even_text(row: Row) -> str:
    """The work that repays a row's set-up. In a replay, a step is many calls."""
    steps = row["break_even_steps"]
    if steps is None:
        return ""
    if row["calls"]:
        return f"{steps * row['calls']:,} calls"
    return f"{steps:,} steps"


def commit_text(row: Row) -> str:
    commit = (row["git_commit"] or "")[:7]
    return f"{commit} (edited)" if row["git_dirty"] else commit


def host_memory_text(row: Row) -> str:
    """The host memory, where the peak alone would mislead: that leaves out a track, a loader, and all off the GPU."""
    peak_is_partial = row["track_s"] or row["data_items"] or row["loader_startup_s"] or row["device_uuid"]
    host_bytes = row["host_memory_bytes"] or row["resident_memory_bytes"]
    if peak_is_partial and host_bytes:
        return units.size(host_bytes)
    return ""


def _epoch_text(row: Row) -> str:
    if row["epoch_s"] is None:
        return ""
    text = units.seconds(row["epoch_s"])
    if row["epoch_kind"] == "projected":
        text += " (projected)"
    return text


def _margin_text(margin_s: float) -> str:
    if margin_s >= 0:
        return f"met by {units.seconds(margin_s)}"
    return f"missed by {units.seconds(-margin_s)}"


def _layer_types_text(layers_by_type: dict[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in layers_by_type.items())


SIGNATURE_FIELD = Field[Row]("signature", lambda row: row["signature"], is_number=False)
COMMIT_FIELD = Field("commit", commit_text, is_number=False, column="git_commit")
_FORWARD = figure("forward", "forward_s", units.seconds)
_BACKWARD = figure("backward", "backward_s", units.seconds)
_UPDATE = figure("update", "optimizer_s", units.seconds)
_TRANSFER = figure("transfer", "transfer_s", units.seconds)
_COLLATE = figure("collate", "collate_s", units.seconds)


def _flops_text(row: Row) -> str:
    if row["flops"] is None:
        return ""
    text = units.flop(row["flops"])
    return f"at least {text}" if row["flops_partial"] else text


MODEL_FIGURES: tuple[Field[Row], ...] = (
    figure("parameters", "parameters", "{:,}".format),
    Field("work", _flops_text, column="flops"),
)
FIGURES: tuple[Field[Row], ...] = (
    figure("time", "time_s", units.seconds),
    Field("95%", half_width),
    figure("calls", "calls", "{:,}".format),
    figure("median call", "call_median_s", units.seconds),
    figure("p99 call", "call_p99_s", units.seconds),
    _FORWARD,
    _BACKWARD,
    _UPDATE,
    figure("other", "other_s", units.seconds),
    figure("first token", "first_token_s", units.seconds),
    figure("next token", "next_token_s", units.seconds),
    figure("tokens/s", "tokens_per_s", units.rate),
    figure("items/s", "throughput", units.rate),
    figure("real time", "realtime_factor", lambda factor: units.rate(factor) + "x"),
    figure("memory", "peak_memory_bytes", units.size),
    figure("step", "step_memory_bytes", units.size),
    Field("host", host_memory_text, column="host_memory_bytes"),
    figure("its loader", "loader_memory_bytes", units.size),
    figure("limit", "time_margin_s", _margin_text),
    figure("compile", "compile_s", units.seconds),
    figure("loss", "loss", "{:.4g}".format),
    figure("SDR", "sdr_db", "{:.2f} dB".format),
    figure("top-1", "top1_accuracy", "{:.2%}".format),
    figure("mIoU", "miou", "{:.2%}".format),
    figure("padding", "padding_share", "{:.0%}".format),
    figure("preparing", "preparation_s", units.seconds),
    figure("quantized", "quantized_size_bytes", units.size),
)
_INPUT_FIGURES = (
    figure("data wait", "data_wait_s", units.seconds),
    _TRANSFER,
    figure("augment", "augment_s", units.seconds),
)
STAGE_FIGURES: tuple[Field[Row], ...] = (*_INPUT_FIGURES, _FORWARD, _BACKWARD, _UPDATE)
COLLATE_FIGURES: tuple[Field[Row], ...] = (_COLLATE, _TRANSFER)
LOADER_FIGURES: tuple[Field[Row], ...] = (
    figure("read", "read_s", units.seconds),
    figure("transform", "transform_s", units.seconds),
    _COLLATE,
    figure("start-up", "loader_startup_s", units.seconds),
    figure("alone", "loader_s", units.seconds),
    figure("overhead", "loader_overhead", "{:.0%}".format),
    Field("epoch", _epoch_text, column="epoch_s"),
)
RANK_FIGURES: tuple[Field[Row], ...] = (
    figure("scaling", "scaling_efficiency", "{:.0%}".format),
    figure("communication", "communication_share", "{:.0%}".format),
)
COST_FIGURES: tuple[Field[Row], ...] = (
    figure("GPU hours", "epoch_gpu_hours", units.hours),
    figure("core hours", "epoch_core_hours", units.hours),
)
RUNTIME_FIGURES: tuple[Field[Row], ...] = (
    figure("computes in", "layers_by_type", _layer_types_text),
    figure("kept in float", "float_layers", lambda layers: str(len(layers) or "")),
    figure("in runtime", "runtime_share", "{:.0%}".format),
    figure("fast calls", "fast_call_share", "{:.0%}".format),
    figure("export", "export_s", units.seconds),
    figure("quantize", "quantize_s", units.seconds),
)
SPEEDUP_FIGURES: tuple[Field[Row], ...] = (
    Field("speed-up (99%)", speedup_text, column="speedup"),
    figure("verdict", "verdict", str),
    figure("time saved", "improvement_percent", "{:.1f}%".format),
    figure("memory saved", "memory_saved_bytes", units.size),
    figure("error", "relative_error", "{:.1e}".format),
    Field("quality", quality_text),
    figure("check", "verification", str),
    Field("loss curve", _curve_text, column="curve_deviation"),
    Field("pays after", break_even_text, column="break_even_steps"),
)


def setting_fields(keys: Iterable[str]) -> list[Field[Row]]:
    """A field for each of these settings."""
    return [_setting_field(key) for key in keys]


def _setting_field(key: str) -> Field[Row]:
    def text(row: Row) -> str:
        value = setting(row, key)
        return "" if value is None else setting_text(value)

    return Field(short_key(key), text, is_number=key in ("batch_size", "chunk_size"))


def main_and_varying_keys(rows: Sequence[Row]) -> list[str]:
    """The main settings, and then the other keys that tell these rows apart."""
    return list(dict.fromkeys([*MAIN_SETTINGS, *varying_keys(rows)]))


def column_field(key: str, rows: Sequence[Row] = ()) -> Field[Row]:
    """The field of any column or config key, under its own name and in the unit that its name gives."""
    column = COLUMNS.get(key) or added_columns(rows).get(key)
    is_number = column is not None and column.kind in ("int", "float")

    def text(row: Row) -> str:
        value = column_or_key(row, key)
        if value is None:
            return ""
        if key in ("flops", "flops_per_s") and row["flops_partial"]:
            return f"at least {value:,.0f}"
        if is_number and key.endswith("_bytes"):
            return units.size(value)
        if is_number and key.endswith("_s") and not key.endswith("per_s"):
            return _signed_seconds(value)
        if isinstance(value, float):
            return f"{value:,.0f}" if abs(value) >= 1e4 else f"{value:.4g}"
        return " ".join(setting_text(value).split())

    return Field(key, text, is_number=is_number, column=key if column else None)


def _signed_seconds(seconds: float) -> str:
    if seconds < 0:
        return f"-{units.seconds(-seconds)}"
    return units.seconds(seconds)


def added_fields(rows: Sequence[Row]) -> list[Field[Row]]:
    """The fields of the columns that plug-ins gave these rows."""
    return [column_field(name, rows) for name in added_columns(rows)]


def all_fields(rows: Sequence[Row]) -> list[Field[Row]]:
    """The fields of one table for rows of any kind. Within a row, the keys of other benchmarks are empty."""
    model, *settings = setting_fields(main_and_varying_keys(rows))
    return [
        SIGNATURE_FIELD,
        model,
        column_field("benchmark"),
        *settings,
        column_field("status"),
        *MODEL_FIGURES,
        *FIGURES,
        *RANK_FIGURES,
        *added_fields(rows),
        *SPEEDUP_FIGURES,
        Field("speed-up by size", _speedup_by_size_text, is_number=False),
        *RUNTIME_FIGURES,
        *_INPUT_FIGURES,
        *LOADER_FIGURES,
        *COST_FIGURES,
        column_field("bottleneck"),
        column_field("device_name"),
        COMMIT_FIELD,
    ]


def describe_row(row: Row, varying: Sequence[str]) -> str:
    """The row in one line: its signature, model, varying settings and benchmark."""
    settings = settings_of(row)
    keys = [key for key in varying if key != "model" and settings.get(key) is not None]
    overrides = [f"{key}={setting_text(settings[key])}" for key in keys]
    return " ".join([row["signature"], row["model"], *overrides, row["benchmark"]])
