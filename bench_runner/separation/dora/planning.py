"""Resolves a past Demucs experiment to its model's arguments, by composing the checkout's own config."""

import fnmatch
import hashlib
import json
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import get_args

from bench_runner.config.compose.composer import compose_foreign
from bench_runner.config.planning.model_sources import suggest
from bench_runner.config.planning.pins import FilePinner
from bench_runner.core import tree
from bench_runner.core.errors import UsageError, nearest
from bench_runner.core.tree import Tree
from bench_runner.separation.demucs.spec import Architecture

_WEIGHT_FILES = ("best.th", "checkpoint.th")


def resolve(plain: Tree, pinner: FilePinner) -> Iterator[str]:
    model = plain["model"]
    if model.get("arguments") is not None:
        return
    root = pinner.locate(plain, "model.root", is_folder=True)
    if not (root / "conf" / "config.yaml").is_file():
        raise UsageError(f"model.root: {root} has no conf/config.yaml, so it is not a checkout of Demucs.")
    edited_ns = max(path.stat().st_ctime_ns for path in (root / "conf").rglob("*.yaml"))
    xps = root / Path(tree.get(_compose(root, (), edited_ns)[0], "dora.dir", "outputs")).expanduser() / "xps"
    argv = _read_argv(xps, model["sig"])
    if (recomputed := _compose(root, argv, edited_ns)[1]) != model["sig"]:
        yield (
            f"The config in {root} now gives the experiment {model['sig']} the Dora signature {recomputed}. "
            "Its defaults have changed, so the model may differ from the one that was trained."
        )
    cfg, model["dora_signature"] = _compose(root, (*argv, *model.get("overrides", ())), edited_ns)
    _describe_model(model, cfg)

    if not model.get("checkpoint"):
        own = _weights(xps / (model["sig"] if model["dora_signature"] == recomputed else model["dora_signature"]))
        model["checkpoint"] = own and str(own)
        if not own and _weights(xps / model["sig"]):
            yield (
                f"The overrides make a new Dora experiment, {model['dora_signature']}, which has no weights. "
                f"To use those of {model['sig']}, add model.checkpoint={_weights(xps / model['sig'])}"
            )
    suggest(model, loss=tree.get(cfg, "optim.loss"))
    optim, test = cfg.get("optim", {}), cfg.get("test", {})
    for name in ("train", "pipeline"):
        named = {"optimizer": optim.get("optim"), "lr": optim.get("lr"), "weight_decay": optim.get("weight_decay")}
        suggest(plain["suite"].get(name), **named)
    quant = cfg.get("quant") or {}
    suggest(plain["suite"].get("pipeline"), clip_grad=optim.get("clip_grad") or None, diffq=quant.get("diffq") or None)
    for name in ("track", "validate"):
        suggest(plain["suite"].get(name), overlap=test.get("overlap"), shifts=test.get("shifts"))


def _weights(folder: Path) -> Path | None:
    return next((folder / name for name in _WEIGHT_FILES if (folder / name).is_file()), None)


def _read_argv(xps: Path, sig: str) -> tuple[str, ...]:
    path = xps / sig / ".argv.json"
    if not path.is_file():
        known = sorted(file.parent.name for file in xps.glob("*/.argv.json"))
        raise UsageError(f"model.sig: {path} does not exist. {nearest(sig, known, most_listed=8)}".strip())
    try:
        argv = json.loads(path.read_bytes())
    except ValueError:
        argv = None
    if not isinstance(argv, list) or not all(isinstance(line, str) for line in argv):
        raise UsageError(f"{path} is damaged: it must hold a JSON list of overrides.")
    return tuple(argv)


@lru_cache(256)
def _compose(root: Path, argv: tuple[str, ...], edited_ns: int) -> tuple[Tree, str]:
    """The config, and its signature as Dora computes it: a hash of what differs from the chosen groups' defaults."""
    last = {line.partition("=")[0]: line for line in argv}
    groups = {key: line for key, line in last.items() if (root / "conf" / key).is_dir()}
    base = dict(tree.leaves(compose_foreign(root / "conf", list(groups.values()))))
    cfg = compose_foreign(root / "conf", list(last.values()))
    delta = [[key, line.partition("=")[2]] for key, line in groups.items()]
    delta += [[key, value] for key, value in tree.leaves(cfg) if key not in base or base[key] != value]
    excluded = [*tree.get(cfg, "dora.exclude", []), "dora.*", "slurm.*"]
    kept = [entry for entry in delta if not any(fnmatch.fnmatch(entry[0], pattern) for pattern in excluded)]
    return cfg, hashlib.sha1(json.dumps(sorted(kept, key=lambda entry: entry[0])).encode()).hexdigest()[:8]


def _describe_model(model: Tree, cfg: Tree) -> None:
    architecture, dset = str(cfg.get("model")), cfg.get("dset", {})
    if architecture not in get_args(Architecture):
        raise UsageError(f"The experiment's model is {architecture}. {nearest('', get_args(Architecture))}")
    try:
        training_length_s = dset["segment"] - dset["shift"]  # what the shift augmentation leaves of a batch
        arguments = {
            "sources": dset["sources"],
            "audio_channels": dset["channels"],
            "samplerate": dset["samplerate"],
            "segment": cfg.get("model_segment") or 4 * dset["segment"],
            **cfg[architecture],
        }
    except KeyError as error:
        raise UsageError(f"The config in {model['root']} has no key {error.args[0]}, which Demucs' has.") from None
    if architecture == "htdemucs" and arguments.get("use_train_segment", True):
        arguments["segment"] = training_length_s
    model.update(architecture=architecture, arguments=tree.copy(arguments), training_length_s=training_length_s)
