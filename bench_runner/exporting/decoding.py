"""Which ways of decoding can be exported, and which an export then takes."""

from pathlib import Path

from bench_runner.config.config import Config
from bench_runner.config.planning.generation import NO_REAL_PROMPTS
from bench_runner.core.errors import UsageError
from bench_runner.exporting.observations import BeamTrial, GenerationFacts
from bench_runner.portable.decoding import Decoding
from bench_runner.verify.texts import changed_texts, text_problem

_LEAST_SPEEDUP = 0.9  # It is timed in one process, so a little less than 1 may be noise.


def refuse_fixed_decoding(config: Config, benchmark: str) -> None:
    """Raises for a fixed number of tokens from a synthetic prompt, which says nothing of the words."""
    options = config.suite[benchmark]
    if options.generates and not options.replays_calls:
        raise UsageError(f"An export of generate is proven on its words in free decoding, so it {NO_REAL_PROMPTS}")


def settle_beams(folder: Path, facts: GenerationFacts | None, config: Config, preparation_s: float) -> None:
    """Has the export take beams or refuse them, if its proof has tried them. `preparation_s` is that of one call."""
    if not (facts and facts["beams"]):
        return
    trial = facts["beams"]
    trial["time_s"] += trial["calls"] * preparation_s
    trial["baseline_time_s"] += trial["calls"] * preparation_s
    trial["problem"] = trial["problem"] or _problem_of(trial, config)
    decoding = Decoding(facts["approximated"], takes_beams=False)
    if not trial["problem"]:
        decoding = Decoding(trial["approximated"])
    decoding.save(folder)


def _problem_of(trial: BeamTrial, config: Config) -> str | None:
    columns = trial["columns"]
    if text_problem(columns, config):
        return f"With them, {changed_texts(columns)} from the original's (word error {columns['word_error']:.1%})."
    speedup = trial["baseline_time_s"] / trial["time_s"]
    if speedup < _LEAST_SPEEDUP:
        return f"With them, the engine is only {speedup:.2f}x as fast."
    return None
