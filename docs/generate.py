"""Writes reference/config.md and columns.md from the code's own definitions. `--check` only compares them."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from bench_runner.config.section import Section
from bench_runner.core import tree

# Before any section is defined. Reading the docstrings would slow every other start.
Section.model_config["use_attribute_docstrings"] = True

# isort: split
from bench_runner.benchmarks.spec import BenchmarkSpec
from bench_runner.config.compose.composer import Composer
from bench_runner.config.config import Config
from bench_runner.config.keys import Keys, sections_of
from bench_runner.config.registry import BENCHMARKS, DATA, LAUNCHERS, MODELS, MODES
from bench_runner.config.roles import Role
from bench_runner.core import columns
from bench_runner.data.spec import DataSpec
from bench_runner.models.spec import HubModel, ModelSpec
from bench_runner.report.text import setting_text
from bench_runner.store import comparison_columns

NOTICE = "<!-- Written by `make docs`. Edit the definitions in the code instead. -->"


UNHASHED = Keys(()).having(Role.UNHASHED)


def is_unhashed(field: FieldInfo) -> bool:
    return any(isinstance(mark, Role) and Role.UNHASHED in mark for mark in field.metadata)


def choices_of(annotation: object) -> list[str]:
    if get_origin(annotation) is Literal:
        return [f"`{choice}`" for choice in get_args(annotation)]
    return [choice for part in get_args(annotation) for choice in choices_of(part)]


def key_table(title: str, prefix: str, fields: dict[str, FieldInfo], defaults: tree.Tree) -> Iterator[str]:
    described = {prefix + name: field for name, field in fields.items() if field.description}
    if described:
        yield f"\n## {title}\n\n| Key | Default | Meaning |\n|---|---|---|"
    for key, field in described.items():
        default = tree.get(defaults, key, None if field.is_required() else field.default)
        choices = [f"`{name}`" for name in MODES.own] if key == "optimize.mode" else choices_of(field.annotation)
        meaning = " ".join(str(field.description).split())
        meaning += f" One of {', '.join(choices)}." if len(choices) > 1 else ""
        mark = " †" if tree.is_under(key, UNHASHED) or is_unhashed(field) else ""
        yield f"| `{key}`{mark} | {'' if default in (None, {}, []) else f'`{setting_text(default)}`'} | {meaning} |"


def own_fields(section: type[Section], shared: type[Section]) -> dict[str, FieldInfo]:
    return {name: field for name, field in section.model_fields.items() if name not in shared.model_fields}


def config_page() -> Iterator[str]:
    composer = Composer()
    defaults = composer.compose(()).config
    yield f"# Config reference\n\n{NOTICE}\n\nKeys marked † are not part of the [signature](signatures.md)."
    yield "\n## Groups\n\n| Group | Options |\n|---|---|"
    for group in composer.compose(()).choices:
        yield f"| `{group}` | {', '.join(f'`{option}`' for option in composer.options(group))} |"
    yield from key_table("Top level", "", Config.model_fields, defaults)
    yield from key_table("Every model", "model.", ModelSpec.model_fields, {})
    for name in MODELS.own:
        model = MODELS.spec(name)
        shared = HubModel if issubclass(model, HubModel) else ModelSpec
        yield from key_table(f"Models with `source: {name}`", "model.", own_fields(model, shared), {})
    yield from key_table("`hf`, `timm` and `torchvision`", "model.", own_fields(HubModel, ModelSpec), {})
    yield from key_table("Every benchmark", "suite.NAME.", BenchmarkSpec.model_fields, {})
    for name in BENCHMARKS.own:
        options = own_fields(BENCHMARKS.spec(name), BenchmarkSpec)
        yield from key_table(f"The `{name}` benchmark", f"suite.{name}.", options, {})
    yield from key_table("Every kind of data", "data.", DataSpec.model_fields, {})
    for name in DATA.own:
        yield from key_table(f"`data={name}`", "data.", own_fields(DATA.spec(name), DataSpec), {})
    for name, field in Config.model_fields.items():
        for section in sections_of(field.annotation) if name not in ("model", "suite", "data", "launcher") else []:
            yield from key_table(f"`{name}`", f"{name}.", section.model_fields, defaults)
    for name in LAUNCHERS.own:
        yield from key_table(f"`launcher={name}`", "launcher.", LAUNCHERS.spec(name).model_fields, defaults)


def columns_page() -> Iterator[str]:
    yield f"# Column reference\n\n{NOTICE}\n"
    yield "`results.parquet` has one row for each run and benchmark. An unknown value is null, never 0."
    yield "A `json` column holds JSON as text."
    other_files = {
        "samples.parquet": columns.SAMPLE_COLUMNS,
        "telemetry.parquet": columns.TELEMETRY_COLUMNS,
        "comparisons.parquet": comparison_columns.OF_BOTH,
        "comparisons.parquet, for each side with `_a` and `_b`": comparison_columns.OF_EACH_SIDE,
    }
    for title, section in (columns.SECTIONS | other_files).items():
        yield f"\n## {title}\n\n| Column | Type | Meaning |\n|---|---|---|"
        yield from (f"| `{column.name}` | {column.kind} | {column.meaning} |" for column in section)


for file_name, lines in (("config.md", config_page()), ("columns.md", columns_page())):
    path, text = Path(__file__).parent / "reference" / file_name, "\n".join(lines) + "\n"
    if "--check" not in sys.argv:
        path.write_text(text, encoding="utf-8")
    elif path.read_text(encoding="utf-8") != text:
        sys.exit(f"{path} is out of date. Run `make docs`.")
