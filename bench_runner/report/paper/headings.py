"""The names of columns and keys, as a paper's reader sees them."""

from collections.abc import Sequence

from bench_runner.report.study import Study

_NAMES = {
    "batch_size": "Batch",
    "chunk_size": "Chunk",
    "chunk_samples": "Chunk (samples)",
    "optimize": "Mode",
    "device_name": "Device",
    "git_commit": "Commit",
    "torch_version": "PyTorch",
    "world_size": "Ranks",
    "parameters": "Params",
    "trainable_parameters": "Trainable params",
    "model_bytes": "Model size",
    "flops": "FLOPs",
    "flops_per_s": "FLOP rate",
    "time_p90_s": "Time, p90",
    "time_p99_s": "Time, p99",
    "call_median_s": "Median call",
    "call_p99_s": "p99 call",
    "realtime_factor": "Speed",
    "tokens_per_s": "Generation",
    "peak_memory_bytes": "Memory",
    "speedup": "Speed-up",
    "improvement_percent": "Time saved",
    "sdr_db": "SDR",
    "snr_db": "SNR",
    "top1_accuracy": "Top-1",
    "miou": "mIoU",
}
_ACRONYMS = ("gpu", "cpu", "cuda", "cudnn", "io", "lstm", "fft", "snr", "tf32")
_SAY_NOTHING_ALONE = ("source", "target", "path", "name", "file", "config", "type", "mode", "enabled")


def name_of(key: str, unit_suffix: str = "") -> str:
    """A key or a column in words, such as `Width` for `model.kwargs.width`."""
    if key in _NAMES:
        return _NAMES[key]
    parts = key.removesuffix(unit_suffix).split(".")
    kept = parts[-2:] if parts[-1] in _SAY_NOTHING_ALONE else parts[-1:]
    words = [word.upper() if word in _ACRONYMS else word for word in "_".join(kept).split("_") if word]
    name = " ".join(words) or key
    return name[0].upper() + name[1:]


def names_of(keys: Sequence[str]) -> dict[str, str]:
    """Each key's name. Keys that would share one are written in full."""
    names = [name_of(key) for key in keys]
    return {key: name if names.count(name) == 1 else key for key, name in zip(keys, names, strict=True)}


def in_a_sentence(name: str) -> str:
    """A name without its capital, unless it has others."""
    return name[0].lower() + name[1:] if name[1:].islower() else name


def describe_values(keys: Sequence[str], texts: Sequence[str]) -> str:
    """Values of keys in words, such as `width 8, bf16`."""
    names = names_of(keys)
    phrases = []
    for key, text in zip(keys, texts, strict=True):
        if text and key in ("model", "benchmark", "precision", "device_name"):  # Their values speak for themselves.
            phrases.append(text)
        elif text and key == "optimize":
            phrases.append("eager" if text == "default" else text)
        elif text:
            phrases.append(f"{in_a_sentence(names[key])} {text}")
    return ", ".join(phrases)


def describe_shared(study: Study) -> str:
    """A sentence with the main and the swept settings that all rows have in common, or nothing."""
    keys = ["model", *study.swept, "benchmark", "batch_size", "chunk_size", "precision", "optimize"]
    keys += ["device_name", "threads", "torch_version"]
    ran = [row for row in study.rows if row["time_s"]] or study.rows
    shared = [key for key in keys if key not in study.keys and len(study.grouped(ran, [key])) == 1]
    settings = describe_values(shared, study.texts(ran[0], shared))
    return f"All rows: {settings}." if settings else ""
