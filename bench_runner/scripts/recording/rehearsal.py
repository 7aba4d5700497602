"""Plans a command on empty recordings, so that what no script could take is refused before the script runs."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from bench_runner.config.recording_file import SUFFIX, GenerationFacts, RecordingFacts, write_recording
from bench_runner.core.errors import UsageError
from bench_runner.scripts.recording.overrides import key_of, model_overrides, other_limits, overrides_for
from bench_runner.scripts.recording.recording import RecordedModule, Recording

TWO_MODELS = "The script after -- is the model. Drop {}, or the script."
_NAME_THE_MODEL = ("model", "model.source", "model.recording", "model.target", "model.name")
_DIVISIBLE_BATCH = 2**10 * 3**2 * 5 * 7  # by any likely world_size, while the script's batch is not known

PlanT = TypeVar("PlanT")


@dataclass(frozen=True, kw_only=True)
class Rehearsal(Generic[PlanT]):
    """What a command makes of the two kinds of module: those that are called, and those that generate."""

    plan: PlanT  # of one kind
    errors: dict[bool, UsageError]  # of the kind that it cannot take, by whether that generates
    records_generate: bool  # False if it names a suite that only the modules within `generate` can serve

    def refusal_of(self, module: RecordedModule) -> str | None:
        """Returns why the module is left out, if it is."""
        if module.generates not in self.errors:
            return None
        return f"{module.name} is left out. {self.errors[module.generates]}"


def rehearse(overrides: Sequence[str], plan: Callable[[list[str], bool], PlanT], names_suite: bool) -> Rehearsal[PlanT]:
    """Raises UsageError for overrides that no recording could take.

    `plan` plans a command's overrides. It gets them after those of an empty recording, and whether that generates.
    """
    for line in overrides:
        if key_of(line) in _NAME_THE_MODEL:
            raise UsageError(TWO_MODELS.format(line))
    plans = {}
    errors = {}
    with tempfile.TemporaryDirectory(prefix="bench-runner-") as folder:
        for generates in (False, True):
            lines = [*_empty_recording(Path(folder), generates), *overrides_for(generates, overrides)]
            try:
                plans[generates] = plan(lines, generates)
            except UsageError as error:
                errors[generates] = error
    if not plans:
        raise errors[any(line.lstrip("+").startswith(("suite=generate", "suite.generate")) for line in overrides)]
    names_other_suite = names_suite and False in plans
    return Rehearsal(plan=next(iter(plans.values())), errors=errors, records_generate=not names_other_suite)


def _empty_recording(folder: Path, generates: bool) -> list[str]:
    """Writes one, and returns the overrides that make it the model."""
    path = folder / f"{'generate' if generates else 'forward'}{SUFFIX}"
    facts = RecordingFacts(
        digest="",
        module_file=path.name,
        batch_size=_DIVISIBLE_BATCH,
        batch_axes=[0],
        generation=GenerationFacts() if generates else None,
    )
    write_recording(path, facts, {})
    return model_overrides(str(path), "script")


def refuse_unused_limits(overrides: Sequence[str], recording: Recording) -> None:
    """Raises UsageError for a limit on quality that none of the script's modules has a measure for."""
    kinds = {module.generates for module in recording.modules}
    if len(kinds) > 1:
        return
    (generates,) = kinds
    for line in overrides:
        key = key_of(line)
        if key not in other_limits(generates) or line.endswith("=null"):
            continue
        if generates:
            raise UsageError(f"{key} does not apply to generated texts. Use verify.max_wer, or --max-wer in tune.")
        raise UsageError("A limit on the word error needs calls of generate, and none of the script's was recorded.")
