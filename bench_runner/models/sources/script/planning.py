"""Plans `model=script`: finds the recording, and refuses what its calls cannot give."""

from pathlib import Path

from bench_runner.config.planning.pins import FilePinner
from bench_runner.config.recording_file import RecordingFacts, dataset_path, module_path, read_facts, read_loader_facts
from bench_runner.core.errors import UsageError
from bench_runner.core.tree import Tree

_BENCHMARKS = ("replay", "inference", "train", "pipeline", "loader", "collate")


def resolve(plain: Tree, pinner: FilePinner) -> None:
    model = plain["model"]
    path = _locate_recording(plain, "model", pinner)
    facts = read_facts(path)
    module = module_path(path, facts)
    if not module.is_file():
        raise UsageError(f"{module} is gone. It holds the weights of {path.name}, and must lie beside it.")
    model["autocast"] = facts.autocast
    if facts.generation:
        _refuse_all_but_generating(plain)
    elif not model["example"]:
        _refuse_what_calls_cannot_give(plain, facts)
    if plain["data"]["source"] == "script":
        _check_loader(plain, _locate_recording(plain, "data", pinner))


def _locate_recording(plain: Tree, section: str, pinner: FilePinner) -> Path:
    key = f"{section}.recording"
    in_this_store = Path(plain["output_dir"], "modules", Path(plain[section]["recording"]).name)
    is_stored_config = key in plain["pins"]
    if is_stored_config and in_this_store.is_file():  # The store may have been moved or copied.
        plain[section]["recording"] = str(in_this_store)
    return pinner.locate(plain, key)


def _check_loader(plain: Tree, path: Path) -> None:
    facts = read_loader_facts(path)
    dataset = dataset_path(path, facts)
    if not dataset.is_file():
        raise UsageError(f"{dataset} is gone. It holds the data set of {path.name}, and must lie beside it.")
    benchmarks = {name for name, options in plain["suite"].items() if options is not None}
    if not facts.inputs and not benchmarks <= {"loader", "collate"}:
        raise UsageError("The script changes its batches before its model gets them, so only suite=loader can run.")


def _refuse_all_but_generating(plain: Tree) -> None:
    suite = {name: options for name, options in plain["suite"].items() if options is not None}
    if list(suite) != ["generate"]:
        raise UsageError("A script's calls of generate serve suite=generate alone.")
    if plain["model"]["example"]:
        return
    if suite["generate"].get("decoding") != "free" or plain["chunk_size"] or suite["generate"].get("chunk_size"):
        raise UsageError(
            "A script's calls of generate keep their own lengths, and decode to the model's own stop. "
            "For prompts of one size, give model=hf model.name=NAME suite=generate in place of the script."
        )


def _refuse_what_calls_cannot_give(plain: Tree, facts: RecordingFacts) -> None:
    suite = {name: options for name, options in plain["suite"].items() if options is not None}
    for name, options in suite.items():
        if name == "generate":
            raise UsageError("suite=generate needs calls of transformers' generate, and these are forward passes.")
        if name not in _BENCHMARKS:
            raise UsageError(f"A recorded script serves suite={', '.join(_BENCHMARKS)}, but not {name}.")
        if plain["chunk_size"] or options.get("chunk_size"):
            raise UsageError("A script's recorded calls keep their own sizes. Drop chunk_size, or change its input.")
    splits_batch = any((options.get("accumulate") or 1) != 1 for options in suite.values())
    if splits_batch and (facts.batch_axes is None or any(facts.batch_axes)):
        raise UsageError("accumulate splits the first axis, which is not the batch of these calls.")
