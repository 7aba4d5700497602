"""Proves a recorded module in bench-runner's own environment, and puts it into the store.

This runs in a process of its own, since it imports torch and runs the user's code.
"""

import hashlib
import json
import shutil
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from bench_runner.benchmarks.real_calls.sample import RealCalls
from bench_runner.config.recording_file import SUFFIX, RecordingFacts, write_recording
from bench_runner.core.atomic import CannotWrite, replacing
from bench_runner.models.sources.script.calls import items_in, largest_of
from bench_runner.scripts.recording.candidate import CALLS, MODULE, Candidate, Finished
from bench_runner.scripts.recording.content import digest_of_content
from bench_runner.scripts.recording.inside.pool import Calls
from bench_runner.scripts.recording.repeating import Repeater, Unsuitable
from bench_runner.scripts.recording.sampling import sample_of_run

_DEEPEST_OBJECTS = 20_000  # frames that hashing a module may take


def finish_all(candidates: str, folder: str) -> list[dict[str, Any]]:
    """Stores each candidate of a JSON file in the folder. Returns a `Finished` for each."""
    sys.setrecursionlimit(_DEEPEST_OBJECTS)
    results = []
    for fields in json.loads(Path(candidates).read_text()):
        try:
            result = finish(Candidate.from_json(fields), Path(folder))
        except Unsuitable as error:
            result = Finished(obstacle=str(error))
        except CannotWrite:
            raise
        except (Exception, SystemExit) as error:
            cause = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(".")
            result = Finished(obstacle=f"does not run outside the script ({cause})", has_failed=True)
        results.append(asdict(result))
    return results


def finish(candidate: Candidate, store_folder: Path) -> Finished:
    assert candidate.folder is not None and candidate.setting is not None
    folder = Path(candidate.folder)
    calls: Calls = torch.load(folder / CALLS, weights_only=False, mmap=True)
    repeater = Repeater(candidate)
    module_digest = digest_of_content(tuple(repeater.saved), candidate.read_names)
    keeps_hooks = repeater.prove()
    axes = repeater.batch_axes(list(calls.kept.values()))
    sample = sample_of_run(calls, axes)

    tensors = [list(call.tensors) for call in sample.calls]
    content = (module_digest, keeps_hooks, candidate.has_unseeded_weights, _content_of(sample))
    digest = hashlib.sha256(repr(content).encode()).hexdigest()
    facts = RecordingFacts(
        digest=f"sha256:{digest}",
        module_file=f"{module_digest[:16]}.module",
        batch_size=items_in(largest_of(tensors), axes),
        batch_axes=axes,
        untimed=[index for index, call in enumerate(sample.calls) if not call.is_timed],
        has_unseeded_weights=candidate.has_unseeded_weights,
        keeps_hooks=keeps_hooks,
        autocast=candidate.setting.autocast,
        warnings=[*candidate.warnings, *sample.warnings],
    )
    with replacing(store_folder / facts.module_file) as temporary:
        shutil.copyfile(folder / MODULE, temporary)
    torch.save(tensors, folder / "sample.pt")
    path = store_folder / f"{digest[:16]}{SUFFIX}"
    write_recording(path, facts, folder / "sample.pt")
    return Finished(file=str(path), module_digest=module_digest, returns_loss=repeater.returns_loss)


def _content_of(sample: RealCalls) -> list[tuple[str, bool]]:
    return sorted((call.digest, call.is_timed) for call in sample.calls)
