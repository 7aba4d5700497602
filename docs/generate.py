"""Writes the manual's reference of commands, keys, columns and Python functions from the code's own definitions.

It also writes the keys that tab completion offers.
With `--check` it writes nothing, and fails if a page is out of date.
"""

import argparse
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from pydantic.fields import FieldInfo

from bench_runner.config.section import Section
from bench_runner.core import tree

# This must precede the definition of any section. Reading the docstrings would slow every other start.
Section.model_config["use_attribute_docstrings"] = True

# isort: split
from bench_runner import api
from bench_runner.benchmarks.spec import BenchmarkSpec
from bench_runner.cli.commands import COMMANDS
from bench_runner.cli.completion.overrides import KEYS_FILE
from bench_runner.cli.completion.schema import keys_file_text
from bench_runner.cli.parsers import parser_for, script_usage
from bench_runner.config.compose.composer import Composer
from bench_runner.config.config import Config
from bench_runner.config.keys import Keys, choices_of, sections_of
from bench_runner.config.registry import BENCHMARKS, DATA, LAUNCHERS, MODELS, MODES
from bench_runner.config.roles import Role
from bench_runner.core import columns
from bench_runner.data.spec import DataSpec
from bench_runner.models.spec import ModelSpec
from bench_runner.report.text import setting_text
from bench_runner.store import comparison_columns

NOTICE = "<!-- Written by `make docs`. Edit the definitions in the code instead. -->"
UNHASHED_KEYS = Keys(()).having(Role.UNHASHED)


def quoted(names: Iterable[object]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def table(title: str, header: str, rows: list[str]) -> Iterator[str]:
    """The lines of a section that holds one table. A table with no rows gives none."""
    if rows:
        yield f"\n## {title}\n"
        yield header
        yield "|---" * (header.count("|") - 1) + "|"
        yield from rows


def grouped_by_owners(rows_by_owner: dict[str, list[str]]) -> dict[tuple[str, ...], list[str]]:
    """Each distinct row once, under all the owners that have it. The most widely shared rows come first."""
    owners_by_row: dict[str, list[str]] = {}
    for owner, rows in rows_by_owner.items():
        for row in rows:
            owners_by_row.setdefault(row, []).append(owner)
    groups: dict[tuple[str, ...], list[str]] = {}
    for row, owners in owners_by_row.items():
        groups.setdefault(tuple(owners), []).append(row)
    return dict(sorted(groups.items(), key=lambda group: -len(group[0])))


def flag_row(action: argparse.Action) -> str:
    usage = quoted(action.option_strings)
    meaning = action.help
    if action.nargs != 0:
        usage = f"{usage[:-1]} {action.metavar or action.dest.upper()}`"
    if action.choices:
        meaning = f"{quoted(action.choices)}; {meaning}"
    return f"| {usage} | {meaning} |"


def commands_page() -> Iterator[str]:
    yield f"# Commands\n\n{NOTICE}\n"
    yield "Every command takes `output_dir=DIR`, and its `--help` has examples."
    first_command_by_row: dict[str, str] = {}
    for name, command in COMMANDS.items():
        title = name or "bench-runner"
        usage = " ".join(filter(None, ["bench-runner", name, command.usage, script_usage(command)]))
        yield f"\n## {title}\n\n`{usage}`\n\n{command.summary}"
        new_rows = []
        shared_flags = []
        for action in parser_for(name)._actions:
            if not action.option_strings or action.dest == "help":
                continue
            row = flag_row(action)
            first_command = first_command_by_row.setdefault(row, title)
            if first_command == title:
                new_rows.append(row)
            else:
                shared_flags.append(f"[`{action.option_strings[0]}`](#{first_command})")
        if shared_flags:
            yield f"Shared flags: {', '.join(shared_flags)}."
        if new_rows:
            yield "\n| Flag | Meaning |\n|---|---|"
            yield from new_rows


def is_unhashed(key: str, field: FieldInfo) -> bool:
    has_role = any(isinstance(mark, Role) and Role.UNHASHED in mark for mark in field.metadata)
    return has_role or tree.is_under(key, UNHASHED_KEYS)


def key_row(key: str, field: FieldInfo, defaults: tree.Tree) -> str:
    name = f"`{key}`"
    if is_unhashed(key, field):
        name += "†"

    meaning = " ".join(str(field.description).split())
    choices = list(MODES.builtin) if key == "optimize.mode" else choices_of(field.annotation)
    if len(choices) > 1:
        meaning += f" One of {quoted(choices)}."

    default = tree.get(defaults, key, None if field.is_required() else field.default)
    if default not in (None, {}, []):
        name += f" = `{setting_text(default)}`"
    return f"| {name} | {meaning} |"


def key_rows(prefix: str, section: type[Section], defaults: tree.Tree) -> list[str]:
    fields = section.model_fields
    return [key_row(prefix + name, field, defaults) for name, field in fields.items() if field.description]


def key_table(title: str, rows: list[str]) -> Iterator[str]:
    return table(title, "| Key and default | Meaning |", rows)


def spelled_out(row: str, benchmarks: tuple[str, ...]) -> str:
    """The row with its `suite.NAME.` key written for each benchmark, so that a search finds the key as it is typed."""
    return re.sub(r"`suite\.NAME\.(\w+)`", lambda key: quoted(f"suite.{name}.{key[1]}" for name in benchmarks), row)


def plugin_tables(noun: str, prefix: str, base: type[Section], specs: dict[str, type[Section]]) -> Iterator[str]:
    """The keys of one kind of plug-in: those of `base`, and then the others under the specs that have them."""
    yield from key_table(f"Every {noun}", key_rows(prefix, base, {}))
    base_names = tuple(f"| `{prefix}{name}`" for name in base.model_fields)
    rows_by_spec = {}
    for name, spec in specs.items():
        rows_by_spec[name] = [row for row in key_rows(prefix, spec, {}) if not row.startswith(base_names)]
    for names, rows in grouped_by_owners(rows_by_spec).items():
        yield from key_table(f"{noun.capitalize()} {quoted(names)}", [spelled_out(row, names) for row in rows])


def config_page() -> Iterator[str]:
    composer = Composer()
    composed = composer.compose(())
    yield f"# Config keys\n\n{NOTICE}\n"
    yield "Keys marked † are not part of the [signature](../methods/signatures.md)."
    yield "In `suite.NAME`, `NAME` is any benchmark."
    groups = [f"| `{group}` | {quoted(composer.options(group))} |" for group in composed.choices]
    yield from table("Groups", "| Group | Options |", groups)
    yield from key_table("Top level", key_rows("", Config, composed.config))
    for name, field in Config.model_fields.items():
        if name not in ("model", "suite", "data", "launcher"):
            for section in sections_of(field.annotation):
                yield from key_table(f"`{name}`", key_rows(f"{name}.", section, composed.config))
    kinds = [
        ("model source", "model.", ModelSpec, MODELS),
        ("benchmark", "suite.NAME.", BenchmarkSpec, BENCHMARKS),
        ("data set", "data.", DataSpec, DATA),
    ]
    for noun, prefix, base, registry in kinds:
        specs = {name: registry.spec(name) for name in registry.builtin}
        yield from plugin_tables(noun, prefix, base, specs)
    for name in LAUNCHERS.builtin:
        yield from key_table(f"`launcher={name}`", key_rows("launcher.", LAUNCHERS.spec(name), composed.config))


def columns_page() -> Iterator[str]:
    yield f"# Columns\n\n{NOTICE}\n"
    yield "`results.parquet` has one row for each run and benchmark. An unknown value is null, never 0."
    yield "A `json` column holds JSON as text. The other files' columns come last."
    other_files = {
        "samples.parquet": columns.SAMPLE_COLUMNS,
        "telemetry.parquet": columns.TELEMETRY_COLUMNS,
        "comparisons.parquet": comparison_columns.OF_BOTH,
        "comparisons.parquet, for each side with `_a` and `_b`": comparison_columns.OF_EACH_SIDE,
    }
    for title, section in (columns.SECTIONS | other_files).items():
        rows = []
        as_in_results = []
        for column in section:
            if title in other_files and column == columns.COLUMNS.get(column.name):
                as_in_results.append(column.name)
            else:
                rows.append(f"| `{column.name}` ({column.kind}) | {column.meaning} |")
        if as_in_results:
            rows.append(f"| {quoted(as_in_results)} | As in `results.parquet`. |")
        yield from table(title, "| Column | Meaning |", rows)


def call_of(function: Callable[..., object]) -> str:
    """The function's name with its parameters and their defaults, but no types."""
    signature = inspect.signature(function)
    parameters = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return f"{function.__name__}{inspect.Signature(parameters)}"


def python_page() -> Iterator[str]:
    yield f"# Python functions\n\n{NOTICE}\n"
    yield "These are functions of `bench_runner`. [The guide](../guides/python.md) explains `overrides` and `settings`."
    for name in api.__all__:
        function = getattr(api, name)
        yield f"\n## {name}\n\n`{call_of(function)}`\n\n{inspect.getdoc(function)}"


def main() -> None:
    pages = {
        "commands.md": commands_page,
        "config.md": config_page,
        "columns.md": columns_page,
        "python.md": python_page,
    }
    texts = {Path(__file__).parent / "reference" / name: "\n".join(page()) + "\n" for name, page in pages.items()}
    texts[KEYS_FILE] = keys_file_text() + "\n"
    for path, text in texts.items():
        if "--check" not in sys.argv:
            path.write_text(text, encoding="utf-8")
        elif path.read_text(encoding="utf-8") != text:
            sys.exit(f"{path} is out of date. Run `make docs`.")


if __name__ == "__main__":
    main()
