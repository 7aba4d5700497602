"""The results as tables for a terminal: one for each model, benchmark and kind of device."""

from collections.abc import Sequence

from rich.console import Console

from bench_runner.config.setting import SETTING
from bench_runner.config.variants import worth_naming
from bench_runner.core import tree
from bench_runner.core.row import Row
from bench_runner.report.console import Field, failure_note, print_table, say
from bench_runner.report.fields import (
    FIGURES,
    LOADER_FIGURES,
    RUNTIME_FIGURES,
    SPEEDUP_FIGURES,
    STAGE_FIGURES,
    added_fields,
    commit_text,
    setting_fields,
)
from bench_runner.report.memory import print_memory
from bench_runner.report.notes import causes_and_warnings
from bench_runner.report.text import setting_text
from bench_runner.status import Status
from bench_runner.store.differences import MAIN_SETTINGS, in_sections, settings_of, varying_keys, varying_paths
from bench_runner.store.settings import baseline_in
from bench_runner.store.store import Store

_MODEL_NAMES = ("model.name", "model.type", "model.config", "model.sig", "model.checkpoint")
_MOST_NOTES = 20


def print_results(
    console: Console, rows: Sequence[Row], store: Store, with_history: bool = False, with_memory: bool = False
) -> None:
    for (model, benchmark, device), section in in_sections(rows).items():
        varying = varying_keys(section)
        settings = settings_of(section[0])
        named = [key for key in (*_MODEL_NAMES, *MAIN_SETTINGS[1:]) if key not in varying and settings.get(key)]
        shared = [f"{key}={setting_text(settings[key])}" for key in named]
        commits = {commit_text(row) for row in section if row["run_id"]}
        shared += [f"at commit {commit}" for commit in commits if commit and len(commits) == 1]
        say(console, f"{model} {benchmark}" + (f" on {device}" if device else ""), "bold")
        if shared:
            say(console, " ".join(shared), "dim")
        fields = setting_fields(varying)
        if with_history:
            fields[0] = Field("started (UTC)", lambda row: row["started_at"][:19].replace("T", " "), False)
        if len(commits) > 1:
            fields.append(Field("commit", commit_text, False))
        if any(row["status"] != Status.OK for row in section):
            fields.append(Field("status", lambda row: row["status"], False))
        _print_figures(console, fields, section)
        if with_memory:
            print_memory(console, [*fields[:1], *setting_fields(varying)[1:]], section)
        if outside := [row for row in section if row["compute_type"] or row["provider"]]:
            say(console, "what ran", "dim")
            print_table(console, [fields[0], *setting_fields(["precision", "optimize"])[1:], *RUNTIME_FIGURES], outside)
        if compared := [row for row in section if row["verdict"] or row["verification"]]:
            say(console, f"against {baseline_text(compared)}", "dim")
            settings_keys = (*SETTING, *(key for row in compared for key in row["variant"] or ()))
            own = set(varying_keys(compared)) | {key for key in varying if tree.is_under(key, settings_keys)}
            print_table(
                console,
                [fields[0], *setting_fields([key for key in varying if key in own])[1:], *SPEEDUP_FIGURES],
                compared,
            )
        say(console)
    _print_notes(console, rows, store)


def _print_figures(console: Console, fields: Sequence[Field], rows: Sequence[Row]) -> None:
    if rows[0]["benchmark"] == "collate":
        print_table(console, [*fields, *FIGURES, LOADER_FIGURES[2], STAGE_FIGURES[1]], rows)
        return
    loaded = [row for row in rows if row["loader_startup_s"] is not None]
    in_stages = [field.heading for field in STAGE_FIGURES if loaded]
    print_table(
        console, [*fields, *(field for field in FIGURES if field.heading not in in_stages), *added_fields(rows)], rows
    )
    for title, figures in (("a step's stages", STAGE_FIGURES), ("the loader, for each batch", LOADER_FIGURES)):
        if any(field.text(row) for field in figures for row in loaded):
            say(console, title, "dim")
            print_table(console, [fields[0], *setting_fields(varying_paths(loaded))[1:], *figures], loaded)


def baseline_text(rows: Sequence[Row]) -> str:
    keys = (*SETTING, "batch_size", "chunk_size")
    described = {
        " ".join(
            [
                *(f"{key}={setting_text(value)}" for key in keys if (value := getattr(baseline, key))),
                *(f"{key}={setting_text(value)}" for key, value in worth_naming(baseline.first_values or {}).items()),
            ]
        )
        for baseline in map(baseline_in, rows)
    }
    return described.pop() if len(described) == 1 else "each row's baseline"


def _print_notes(console: Console, rows: Sequence[Row], store: Store) -> None:
    notes = [note for note in causes_and_warnings(rows) if note.kind != Status.CANCELLED]
    for note in notes[:_MOST_NOTES]:
        text = f"warning: {note.message}" if note.kind == "warning" else failure_note(note.rows[0], store)
        say(console, f"{note.subject}: {text}")
    if len(notes) > _MOST_NOTES:
        say(console, f"{len(notes) - _MOST_NOTES} more are in the error and warnings columns.")


def print_plan(console: Console, rows: Sequence[Row]) -> None:
    """A line for each experiment."""
    experiments: dict[int, list[Row]] = {}
    for row in rows:
        experiments.setdefault(row["position"], []).append(row)
    first_rows = [own[0] for own in experiments.values()]
    fields = setting_fields(list(dict.fromkeys([*MAIN_SETTINGS, *varying_keys(first_rows)])))
    suite = Field("benchmarks", lambda row: ",".join(r["benchmark"] for r in experiments[row["position"]]), False)
    print_table(console, [*fields, suite], first_rows)
