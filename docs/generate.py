"""Writes config.md and columns.md from the code's own definitions. `--check` only compares them."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from bench_runner.experiment import keys, tree
from bench_runner.experiment.composer import Composer
from bench_runner.experiment.config import Config
from bench_runner.experiment.data_config import AnyData
from bench_runner.experiment.model_config import AnyModel, HubModel
from bench_runner.experiment.section import Section
from bench_runner.experiment.suite_config import BenchmarkOptions, Suite
from bench_runner.experiment.validation import sections_of, variant_name
from bench_runner.report.text import setting_text
from bench_runner.results import columns

NOTICE = "<!-- Written by `make docs`. Edit the definitions in the code instead. -->"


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
        choices = choices_of(field.annotation)
        meaning = " ".join(str(field.description).split())
        meaning += f" One of {', '.join(choices)}." if len(choices) > 1 else ""
        mark = " †" if tree.is_under(key, keys.UNHASHED) else ""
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
    yield from key_table("Every model", "model.", AnyModel.model_fields, {})
    for model in sections_of(Config.model_fields["model"].annotation):
        shared = HubModel if issubclass(model, HubModel) else AnyModel
        yield from key_table(f"Models with `source: {variant_name(model)}`", "model.", own_fields(model, shared), {})
    yield from key_table("`hf`, `timm` and `torchvision`", "model.", own_fields(HubModel, AnyModel), {})
    yield from key_table("Every benchmark", "suite.NAME.", BenchmarkOptions.model_fields, {})
    for name, field in Suite.model_fields.items():
        options = own_fields(sections_of(field.annotation)[0], BenchmarkOptions)
        yield from key_table(f"The `{name}` benchmark", f"suite.{name}.", options, {})
    yield from key_table("Every kind of data", "data.", AnyData.model_fields, {})
    for data in sections_of(Config.model_fields["data"].annotation):
        yield from key_table(f"`data={variant_name(data)}`", "data.", own_fields(data, AnyData), {})
    for name, field in Config.model_fields.items():
        sections = sections_of(field.annotation) if name not in ("model", "suite", "data") else []
        for section in sections:
            title = f"`{name}={variant_name(section)}`" if len(sections) > 1 else f"`{name}`"
            yield from key_table(title, f"{name}.", section.model_fields, defaults)


def columns_page() -> Iterator[str]:
    yield f"# Column reference\n\n{NOTICE}\n"
    yield "`results.parquet` has one row for each run and benchmark. An unknown value is null, never 0."
    yield "A `json` column holds JSON as text."
    for title, section in (
        columns.SECTIONS | {"samples.parquet": columns.SAMPLE_COLUMNS, "telemetry.parquet": columns.TELEMETRY_COLUMNS}
    ).items():
        yield f"\n## {title}\n\n| Column | Type | Meaning |\n|---|---|---|"
        yield from (f"| `{column.name}` | {column.kind} | {column.meaning} |" for column in section)


for file_name, lines in (("config.md", config_page()), ("columns.md", columns_page())):
    path, text = Path(__file__).with_name(file_name), "\n".join(lines) + "\n"
    if "--check" not in sys.argv:
        path.write_text(text, encoding="utf-8")
    elif path.read_text(encoding="utf-8") != text:
        sys.exit(f"{path} is out of date. Run `make docs`.")
