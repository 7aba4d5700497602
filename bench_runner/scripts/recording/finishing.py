"""Proves a recorded module in bench-runner's own environment, and writes its files for the store.

This runs in a process of its own, since it imports torch and runs the user's code.
"""

import hashlib
import json
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar

import torch

from bench_runner.benchmarks.real_calls.sample import RealCalls
from bench_runner.config import recording_file
from bench_runner.config.recording_file import SUFFIX, RecordingFacts, write_recording
from bench_runner.core.atomic import CannotWrite, replacing
from bench_runner.models.sources.script.calls import items_in, largest_of
from bench_runner.scripts.agent import Agent, AgentContext
from bench_runner.scripts.recording.candidate import CALLS, MODULE, Candidate, Finished
from bench_runner.scripts.recording.content import digest_of_content
from bench_runner.scripts.recording.generation import Generation
from bench_runner.scripts.recording.inside.pool import Calls
from bench_runner.scripts.recording.loader_proof import finish_loader
from bench_runner.scripts.recording.repeating import Repeater, Unsuitable
from bench_runner.scripts.recording.sampling import sample_of_run

_DEEPEST_OBJECTS = 20_000  # frames that hashing a module may take


class Finisher(Agent):
    """Reports a `Finished` for each candidate of its request, and leaves their files in the agents' folder."""

    started: ClassVar["Finisher"]

    def __init__(self, context: AgentContext) -> None:
        super().__init__(context)
        self._results: list[Finished] = []
        Finisher.started = self

    def run(self) -> None:
        self.context.note_call()
        sys.setrecursionlimit(_DEEPEST_OBJECTS)
        request = json.loads(Path(self.context.options["request"]).read_text())
        for fields in request["candidates"]:
            try:
                result = finish(Candidate.from_json(fields), self.context.folder, request["outputs"])
            except Unsuitable as error:
                result = Finished(obstacle=str(error))
            except CannotWrite:
                raise
            except (Exception, SystemExit) as error:
                cause = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(".")
                result = Finished(obstacle=f"does not run outside the script ({cause})", has_failed=True)
            self._results.append(result)

    def finish(self) -> list[dict[str, Any]]:
        return list(map(asdict, self._results))


@contextmanager
def _refusing_writes(files: Sequence[str]) -> Iterator[None]:
    """Workers have no sandbox, so a module must not write any of the script's outputs, by whatever library."""
    before = _change_times(files)
    yield
    for file, time_ns in _change_times(files).items():
        if before.get(file) != time_ns:
            raise Unsuitable(f"writes the file {Path(file).name} when it is called. Move that out of the module")


def _change_times(files: Sequence[str]) -> dict[str, int]:
    times_ns = {}
    for file in files:
        with suppress(OSError):
            times_ns[file] = Path(file).stat().st_mtime_ns
    return times_ns


def finish(candidate: Candidate, out: Path, scripts_outputs: Sequence[str]) -> Finished:
    assert candidate.folder is not None and candidate.setting is not None
    folder = Path(candidate.folder)
    calls: Calls = torch.load(folder / CALLS, weights_only=False, mmap=True)
    generation = Generation(folder, calls) if candidate.generates else None
    repeater = Repeater(candidate, generation.first_options if generation else None)
    module_digest = digest_of_content(tuple(repeater.saved), candidate.read_names)
    with _refusing_writes(scripts_outputs):
        keeps_hooks = repeater.prove()
    axes = repeater.batch_axes(list(calls.kept.values()))
    sample = sample_of_run(calls, axes)

    tensors = [list(call.tensors) for call in sample.calls]
    content: tuple[object, ...] = (module_digest, keeps_hooks, candidate.has_unseeded_weights, _content_of(sample))
    members = {recording_file.CALLS: folder / "sample.pt"}
    generation_facts = None
    if generation:
        content += (generation.digest_of(sample),)
        members |= generation.members()
        generation_facts = generation.facts_of(sample, repeater.saved)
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
        generation=generation_facts,
    )
    with replacing(out / facts.module_file) as temporary:
        shutil.copyfile(folder / MODULE, temporary)
    torch.save(tensors, folder / "sample.pt")
    path = out / f"{digest[:16]}{SUFFIX}"
    write_recording(path, facts, members)
    loader = candidate.loader and finish_loader(candidate.loader, axes, out)
    return Finished(file=path.name, module_digest=module_digest, returns_loss=repeater.returns_loss, loader=loader)


def _content_of(sample: RealCalls) -> list[tuple[str, bool]]:
    return sorted((call.digest, call.is_timed) for call in sample.calls)
