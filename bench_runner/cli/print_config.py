"""`--cfg`: prints a plan's configs, or what Hydra's keys came to."""

from argparse import Namespace
from typing import Any

import yaml
from pydantic_core import to_jsonable_python

from bench_runner.config.compose import hydra_section
from bench_runner.config.compose.composer import Composer
from bench_runner.config.compose.group_choices import GroupChoices
from bench_runner.config.experiment import Experiment, Plan
from bench_runner.config.helper_keys import helper_values
from bench_runner.config.keys import keys_of
from bench_runner.config.planning.request import SweepRequest
from bench_runner.config.roles import Role
from bench_runner.core import tree
from bench_runner.core.errors import UsageError, nearest
from bench_runner.core.tree import Tree

_WHOLE_CONFIG = "_global_"  # Hydra's name for the top, as a package


def print_config(plan: Plan, composer: Composer, arguments: Namespace) -> None:
    package = None if arguments.package == _WHOLE_CONFIG else arguments.package
    request = SweepRequest(composer, GroupChoices(composer), arguments.overrides, arguments.multirun)
    hydra: Tree = {}
    if arguments.cfg != "job":
        hydra = {"hydra": _hydra_section(plan, composer, request, arguments.overrides)}
    if arguments.cfg == "hydra":
        print(_as_yaml(hydra, hydra, package), end="")
        return
    written_keys = _written_keys(composer, request)
    documents = []
    for experiment in plan.experiments:
        helpers = _nested(helper_values(experiment.plain))
        short = hydra | _what_is_set(experiment, written_keys) | helpers
        text = _as_yaml(short, hydra | experiment.plain | helpers, package)
        documents.append(f"# signature {experiment.signature}\n{text}")
    print("---\n".join(documents), end="")


def _as_yaml(short: Tree, whole: Tree, package: str | None) -> str:
    """Returns the short config, or its part `package`. A part that it leaves out comes from the whole one."""
    shown: Any = short
    if package:
        if not tree.has(whole, package):
            raise UsageError(f"The config has no section {package}. {nearest(package, whole)}")
        shown = tree.get(short, package, tree.get(whole, package))
    # Copied, so that YAML has no aliases. After a lone value it would mark the document's end.
    return yaml.safe_dump(tree.copy(shown), sort_keys=False, allow_unicode=True).removesuffix("...\n")


def _what_is_set(experiment: Experiment, written_keys: tuple[str, ...]) -> Tree:
    """Returns a config without its nulls, what planning notes in it, and the defaults of keys that nobody wrote."""
    plain = tree.copy(experiment.plain)
    keys = keys_of(plain)
    for key in (*keys.having(Role.FILLED_IN), "baseline.resolved"):
        tree.remove(plain, key)
    for key, value in list(tree.leaves(plain)):
        has_default = key in keys.fields and value == to_jsonable_python(keys.fields[key].default, fallback=str)
        if has_default and not tree.is_under(key, written_keys):
            tree.remove(plain, key)
    return _without_unset(plain, "", free_form=keys.having(Role.FREE_FORM))


def _written_keys(composer: Composer, request: SweepRequest) -> tuple[str, ...]:
    """Returns the keys that a file, an override or the preset gives a value."""
    all_axes = (request.typed, request.preset.grid, *request.preset.combinations)
    overridden = [key for axes in all_axes for key in axes if not composer.is_group(key)]
    return (*composer.keys_in_files(), *overridden)


def _without_unset(section: Tree, prefix: str, free_form: tuple[str, ...]) -> Tree:
    """Returns a section without its nulls and empty parts. In a free-form section, those are values."""
    kept = {}
    for name, value in section.items():
        key = prefix + name
        if isinstance(value, dict) and key not in free_form:
            value = _without_unset(value, f"{key}.", free_form)
        is_bare_benchmark = prefix == "suite." and value == {}
        if value not in (None, {}, []) or is_bare_benchmark:
            kept[name] = value
    return kept


def _nested(helpers: dict[str, Any]) -> Tree:
    """Returns the helper keys in their sections. A group's option gives way to the keys of its file."""
    nested: Tree = {}
    for key, value in helpers.items():
        if not any(other.startswith(f"{key}.") for other in helpers):
            tree.put(nested, key, value)
    return nested


def _hydra_section(plan: Plan, composer: Composer, request: SweepRequest, overrides: list[str]) -> Tree:
    """Returns the keys of Hydra's own config that mean something here, with the values in effect."""
    swept_in_files = {key: list(axis.values) for key, axis in request.preset.grid.items() if key not in request.typed}
    first = plan.experiments[0].plain
    return {
        "mode": "MULTIRUN" if request.is_sweep else "RUN",
        "run": {"dir": first["output_dir"]},
        "sweep": {"dir": first["output_dir"]},
        "launcher": _without_unset(first["launcher"], "launcher.", free_form=()),
        "sweeper": {"params": swept_in_files or None},
        "searchpath": [str(folder) for folder in composer.config_dirs],
        "overrides": {"task": overrides},
        **hydra_section.readable_section(composer.config_name, request.shared_options),
    }
