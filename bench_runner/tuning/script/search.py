"""Plans the search of one of a script's modules."""

from collections.abc import Sequence
from dataclasses import replace

from bench_runner.config.compose.composer import Composer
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
    search = plan_search(composer, [*module.overrides, *kept, *overrides], options)
    if not module.setting:
        return search
    setting_sections = {*_SEARCHED, *map(_section_of, module.setting)}
    others = [line for line in overrides if _section_of(line) not in setting_sections]
    first = plan_search(composer, [*module.overrides, *module.setting, *others], options).experiments[0]
    rivals = [experiment for experiment in search.experiments if experiment.config.setting != first.config.setting]
    return replace(search, experiments=[first, *rivals], has_users_setting=True)


def _section_of(line: str) -> str:
    return line.lstrip("+~").partition("=")[0].partition(".")[0]
