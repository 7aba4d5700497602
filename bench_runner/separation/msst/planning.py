"""Copies an MSST file into the config, with the sizes, optimizer and overlap that it states."""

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
    return read_msst_file(path)


def resolve(plain: Tree, pinner: FilePinner) -> None:
    model, suite = plain["model"], plain["suite"]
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
    loss = MODELS_OWN_LOSS if model["type"] in _RETURN_THEIR_LOSS else None
    suggest(model, default_chunk_size=MsstAudio.of(contents, model["config"]).chunk_size, loss=loss)

    for name in ("track", "validate"):
        suggest(suite.get(name), shifts=0, overlap=overlap_in(contents))
        own_chunk = _separating_chunk(model["type"], contents)
        if plain["chunk_size"] is None and own_chunk != model["default_chunk_size"]:
            suggest(suite.get(name), chunk_size=own_chunk)
    optimizer = training.get("optimizer", "adam")
    for name in ("train", "pipeline"):
        if (train := suite.get(name)) is None or "optimizer" in train:
            continue
        if optimizer not in get_args(OptimizerName):
            raise UsageError(
                f"{model['config']} trains with {optimizer}, which bench-runner does not have. "
                f"Choose a stand-in, such as suite.{name}.optimizer=adamw, or use suite=inference."
            )
        extra = contents.get("optimizer") if isinstance(contents.get("optimizer"), dict) else {}
        decay = extra.get("weight_decay", 0.01 if optimizer == "adamw" else None)
        suggest(
            train, optimizer=optimizer, lr=training.get("lr"), momentum=extra.get("momentum", 0), weight_decay=decay
        )


def _separating_chunk(kind: str, contents: Tree) -> int | None:
    """Where MSST separates in other chunks than it trains on."""
    rate, segment = (tree.get(contents, f"training.{name}") for name in ("samplerate", "segment"))
    if kind == "htdemucs" and rate and segment:
        return round(float(rate) * float(segment))
    own: int | None = tree.get(contents, "inference.chunk_size")
    return own


def warnings(plain: Tree) -> Iterator[str]:
    uses_amp, precision = tree.get(plain, "model.contents.training.use_amp", True), precision_label(plain)
    if precision not in (("amp_fp16",) if uses_amp else ("fp32", "fp32_strict", "tf32")):
        own = "amp_fp16 on a GPU" if uses_amp else "fp32"
        yield f"The file's use_amp is {str(uses_amp).lower()}, so MSST runs it in {own}. This is {precision}."
