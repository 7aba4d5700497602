"""Plans `model=script`: finds the recording, and refuses what its calls cannot give."""

from pathlib import Path

from bench_runner.config.planning.pins import FilePinner
from bench_runner.config.recording_file import RecordingFacts, module_path, read_facts
from bench_runner.core.errors import UsageError
from bench_runner.core.tree import Tree

_BENCHMARKS = ("replay", "inference", "train")


def resolve(plain: Tree, pinner: FilePinner) -> None:
    model = plain["model"]
    in_this_store = Path(plain["output_dir"], "modules", Path(model["recording"]).name)
    is_stored_config = "model.recording" in plain["pins"]
    if is_stored_config and in_this_store.is_file():  # The store may have been moved or copied.
        model["recording"] = str(in_this_store)
    path = pinner.locate(plain, "model.recording")
    facts = read_facts(path)
    module = module_path(path, facts)
    if not module.is_file():
        raise UsageError(f"{module} is gone. It holds the weights of {path.name}, and must lie beside it.")
    model["autocast"] = facts.autocast
    if not model["example"]:
        _refuse_what_calls_cannot_give(plain, facts)


def _refuse_what_calls_cannot_give(plain: Tree, facts: RecordingFacts) -> None:
    suite = {name: options for name, options in plain["suite"].items() if options is not None}
    for name, options in suite.items():
        if name not in _BENCHMARKS:
            raise UsageError(f"A script's recorded calls serve suite=replay, inference and train, but not {name}.")
        if plain["chunk_size"] or options.get("chunk_size"):
            raise UsageError("A script's recorded calls keep their own sizes. Drop chunk_size, or change its input.")
    splits_batch = (suite.get("train", {}).get("accumulate") or 1) != 1
    if splits_batch and (facts.batch_axes is None or any(facts.batch_axes)):
        raise UsageError("suite.train.accumulate splits the first axis, which is not the batch of these calls.")
