"""Plans the search of one of a script's modules."""

from collections.abc import Sequence
from dataclasses import replace

from bench_runner.config.compose.composer import Composer
from bench_runner.core.errors import UsageError
from bench_runner.scripts.recording.overrides import overrides_for
from bench_runner.scripts.recording.recording import RecordedModule
from bench_runner.tuning.options import TuneOptions
from bench_runner.tuning.plan import SearchPlan, plan_search

_SEARCHED = ("precision", "optimize")


def plan_module_search(
    composer: Composer, module: RecordedModule, overrides: Sequence[str], options: TuneOptions
) -> SearchPlan:
    """Returns a search that starts from the script's setting, so that every gain is one over the script as it is.

    That setting fixes no key, as it would if it were typed.
    """
    typed_sections = set(map(_section_of, overrides))
    kept = [line for line in module.setting if _section_of(line) not in {*_SEARCHED, *typed_sections}]
    search = plan_calls(composer, [*module.overrides, *kept, *overrides], options, module.generates)
    if not module.setting:
        return search
    setting_sections = {*_SEARCHED, *map(_section_of, module.setting)}
    others = [line for line in overrides if _section_of(line) not in setting_sections]
    own = plan_calls(composer, [*module.overrides, *module.setting, *others], options, module.generates)
    first = own.experiments[0]
    rivals = [experiment for experiment in search.experiments if experiment.config.setting != first.config.setting]
    return replace(search, experiments=[first, *rivals], has_users_setting=True)


def plan_calls(composer: Composer, overrides: Sequence[str], options: TuneOptions, generates: bool) -> SearchPlan:
    """Returns the search of a recording's calls, with the limits on quality that apply to their kind."""
    overrides = overrides_for(generates, overrides)
    if generates:
        if options.asks_for_sizes:
            raise UsageError("A script's calls of generate keep their own sizes. Drop --over, --step and --max-size.")
        return plan_search(
            composer, ["suite=generate", *overrides], replace(options, min_agreement=None, min_snr_db=None)
        )
    search = plan_search(composer, overrides, replace(options, max_wer=None))
    if search.benchmark not in ("replay", "inference"):
        raise UsageError(f"tune speeds up the calls that a script makes. Drop suite={search.benchmark}.")
    return search


def _section_of(line: str) -> str:
    return line.lstrip("+~").partition("=")[0].partition(".")[0]
