"""Plans `model=dora`: finds a past Demucs experiment's arguments and weights, by composing the checkout's config."""

import fnmatch
import hashlib
import json
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, get_args

from bench_runner.config.compose.composer import compose_foreign
from bench_runner.config.planning.model_sources import suggest
from bench_runner.config.planning.pins import FilePinner
from bench_runner.core import tree
from bench_runner.core.errors import UsageError, nearest
from bench_runner.core.tree import Tree
from bench_runner.separation.demucs.spec import Architecture

_WEIGHT_FILES = ("best.th", "checkpoint.th")


class _Xp(NamedTuple):
    """An experiment of Dora's."""

    cfg: Tree
    sig: str


def resolve(plain: Tree, pinner: FilePinner) -> Iterator[str]:
    model = plain["model"]
    if model.get("arguments") is not None:
        return  # It is resolved already.
    root = pinner.locate(plain, "model.root", is_folder=True)
    if not (root / "conf" / "config.yaml").is_file():
        raise UsageError(f"model.root: {root} has no conf/config.yaml, so it is not a checkout of Demucs.")
    edited_ns = max(path.stat().st_ctime_ns for path in (root / "conf").rglob("*.yaml"))
    default = _compose(root, (), edited_ns)
    xps = root / Path(tree.get(default.cfg, "dora.dir", "outputs")).expanduser() / "xps"
    argv = _read_argv(xps, model["sig"])
    past = _compose(root, argv, edited_ns)
    if past.sig != model["sig"]:
        yield (
            f"The config in {root} now gives the experiment {model['sig']} the Dora signature {past.sig}. "
            "Its defaults have changed, so the model may differ from the one that was trained."
        )
    xp = _compose(root, (*argv, *model.get("overrides", ())), edited_ns)
    model["dora_signature"] = xp.sig
    _describe_model(model, xp.cfg)

    if not model.get("checkpoint"):
        past_weights = _weights_in(xps / model["sig"])
        weights = past_weights if xp.sig == past.sig else _weights_in(xps / xp.sig)
        model["checkpoint"] = weights
        if past_weights and not weights:
            yield (
                f"The overrides make a new Dora experiment, {xp.sig}, which has no weights. "
                f"To use those of {model['sig']}, add model.checkpoint={past_weights}"
            )
    suggest(model, loss=tree.get(xp.cfg, "optim.loss"))
    _suggest_for_suite(plain["suite"], xp.cfg)


def _suggest_for_suite(suite: Tree, cfg: Tree) -> None:
    """Has the benchmarks train and separate as the experiment did."""
    optim = cfg.get("optim", {})
    for name in ("train", "pipeline"):
        suggest(
            suite.get(name), optimizer=optim.get("optim"), lr=optim.get("lr"), weight_decay=optim.get("weight_decay")
        )
    quant = cfg.get("quant") or {}
    suggest(suite.get("pipeline"), clip_grad=optim.get("clip_grad") or None, diffq=quant.get("diffq") or None)
    test = cfg.get("test", {})
    for name in ("track", "validate"):
        suggest(suite.get(name), overlap=test.get("overlap"), shifts=test.get("shifts"))


def _weights_in(folder: Path) -> str | None:
    """The path of the weights in an experiment's folder, if it has any."""
    return next((str(folder / name) for name in _WEIGHT_FILES if (folder / name).is_file()), None)


def _read_argv(xps: Path, sig: str) -> tuple[str, ...]:
    """The overrides that an experiment was started with."""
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
def _compose(root: Path, argv: tuple[str, ...], edited_ns: int) -> _Xp:
    """The experiment for these overrides. `edited_ns` only keeps the cache up to date.

    As in Dora, the signature is a hash of the chosen groups, and of what differs from their defaults.
    """
    overrides = {line.partition("=")[0]: line for line in argv}  # the last one of each key
    groups = {key: line for key, line in overrides.items() if (root / "conf" / key).is_dir()}
    defaults = dict(tree.leaves(compose_foreign(root / "conf", list(groups.values()))))
    cfg = compose_foreign(root / "conf", list(overrides.values()))
    delta = [(key, line.partition("=")[2]) for key, line in groups.items()]
    delta += [(key, value) for key, value in tree.leaves(cfg) if key not in defaults or defaults[key] != value]
    excluded = [*tree.get(cfg, "dora.exclude", []), "dora.*", "slurm.*"]
    hashed = [(key, value) for key, value in delta if not any(fnmatch.fnmatch(key, pattern) for pattern in excluded)]
    hashed.sort(key=lambda entry: entry[0])
    return _Xp(cfg, hashlib.sha1(json.dumps(hashed).encode()).hexdigest()[:8])


def _describe_model(model: Tree, cfg: Tree) -> None:
    """Fills in the architecture and its arguments, as Demucs' `get_model` derives them."""
    architecture = str(cfg.get("model"))
    dset = cfg.get("dset", {})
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
