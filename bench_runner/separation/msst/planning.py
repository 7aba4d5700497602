"""Plans `model=msst`: copies its file into the config, with the sizes, optimizer and overlap that it states."""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import get_args

from bench_runner.benchmarks.spec import OptimizerName
from bench_runner.config.labels import precision_label
from bench_runner.config.planning.model_sources import suggest
from bench_runner.config.planning.pins import FilePinner
from bench_runner.core import tree
from bench_runner.core.errors import UsageError
from bench_runner.core.tree import Tree
from bench_runner.models.spec import MODELS_OWN_LOSS
from bench_runner.separation.msst.config_file import MsstAudio, overlap_in, read_msst_file

# MSST trains these as model(mix, sources), which adds a multi-resolution STFT loss.
_RETURN_THEIR_LOSS = ("bs_roformer", "mel_band_roformer", "bs_conformer", "mel_band_conformer", "bs_mamba2")


@lru_cache(64)
def _read(path: Path, changed_ns: int) -> Tree:
    """Reads a file once for all points of a sweep. `changed_ns` only keeps the cache up to date."""
    return read_msst_file(path)


def resolve(plain: Tree, pinner: FilePinner) -> None:
    model = plain["model"]
    if model.get("root") and not plain.get("snapshot"):
        root = pinner.locate(plain, "model.root", is_folder=True)
        if not any((root / name).exists() for name in ("utils.py", "utils", "msst")):
            raise UsageError(f"model.root: {root} has no utils module, so it is not a checkout of MSST.")
    if model.get("contents") is None:
        path = pinner.locate(plain, "model.config")
        model["contents"] = tree.copy(_read(path, path.stat().st_ctime_ns))
    contents = model["contents"]
    training = contents["training"]
    if training.get("model_type", model["type"]) != model["type"]:
        raise UsageError(f"{model['config']} is for model.type={training['model_type']}, not {model['type']}.")
    suggest(model, default_chunk_size=MsstAudio.of(contents, model["config"]).chunk_size)
    if model["type"] in _RETURN_THEIR_LOSS:
        suggest(model, loss=MODELS_OWN_LOSS)
    _suggest_separation(plain)
    _suggest_optimizer(plain)


def _suggest_separation(plain: Tree) -> None:
    """Has the benchmarks that take whole tracks separate them as MSST does."""
    model = plain["model"]
    chunk_size = _inference_chunk_size(model["type"], model["contents"])
    for name in ("track", "validate"):
        benchmark = plain["suite"].get(name)
        suggest(benchmark, shifts=0, overlap=overlap_in(model["contents"]))
        if plain["chunk_size"] is None and chunk_size != model["default_chunk_size"]:
            suggest(benchmark, chunk_size=chunk_size)


def _inference_chunk_size(model_type: str, contents: Tree) -> int | None:
    """The chunk size that MSST separates with, if the file has one apart from that of training."""
    sample_rate = tree.get(contents, "training.samplerate")
    segment_s = tree.get(contents, "training.segment")
    if model_type == "htdemucs" and sample_rate and segment_s:
        return round(float(sample_rate) * float(segment_s))
    return tree.get(contents, "inference.chunk_size")


def _suggest_optimizer(plain: Tree) -> None:
    """Gives the file's optimizer to each training benchmark that has none."""
    model = plain["model"]
    training = model["contents"]["training"]
    optimizer = training.get("optimizer", "adam")
    options = model["contents"].get("optimizer")
    if not isinstance(options, dict):
        options = {}
    default_weight_decay = 0.01 if optimizer == "adamw" else None  # torch's
    for name in ("train", "pipeline"):
        benchmark = plain["suite"].get(name)
        if benchmark is None or "optimizer" in benchmark:
            continue
        if optimizer not in get_args(OptimizerName):
            raise UsageError(
                f"{model['config']} trains with {optimizer}, which bench-runner does not have. "
                f"Choose a stand-in, such as suite.{name}.optimizer=adamw, or use suite=inference."
            )
        suggest(
            benchmark,
            optimizer=optimizer,
            lr=training.get("lr"),
            momentum=options.get("momentum", 0),
            weight_decay=options.get("weight_decay", default_weight_decay),
        )


def autocast(plain: Tree) -> str:
    """Returns the type that MSST computes in on a GPU."""
    return "fp16" if tree.get(plain, "model.contents.training.use_amp", True) else "fp32"


def warnings(plain: Tree) -> Iterator[str]:
    """Warns if the experiment's precision is not the one that MSST would use."""
    precision = precision_label(plain)
    uses_amp = autocast(plain) == "fp16"
    if uses_amp:
        in_msst = "amp_fp16 on a GPU"
        is_same = precision == "amp_fp16"
    else:
        in_msst = "fp32"
        is_same = precision in ("fp32", "fp32_strict", "tf32")
    if not is_same:
        yield f"The file's use_amp is {str(uses_amp).lower()}, so MSST runs it in {in_msst}. This is {precision}."
