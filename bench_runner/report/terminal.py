"""The results as tables for a terminal: one section for each model, benchmark and kind of device."""

from collections.abc import Sequence

from rich.console import Console

from bench_runner.config.setting import SETTING
from bench_runner.config.variants import without_unset_step_settings
from bench_runner.core import tree
from bench_runner.core.row import Row
from bench_runner.report.by_size import print_by_size
from bench_runner.report.cluster_plan import LEGEND, TITLE, ClusterPlan, cluster_plan
from bench_runner.report.console import Field, failure_note, print_table, say
from bench_runner.report.fields import (
    COLLATE_FIGURES,
    COMMIT_FIELD,
    FIGURES,
    LOADER_FIGURES,
    MODEL_FIGURES,
    RANK_FIGURES,
    RUNTIME_FIGURES,
    SIGNATURE_FIELD,
    SPEEDUP_FIGURES,
    STAGE_FIGURES,
    added_fields,
    commit_text,
    main_and_varying_keys,
    setting_fields,
)
from bench_runner.report.memory import print_memory
from bench_runner.report.notes import WARNING, causes_and_warnings
from bench_runner.report.text import section_title, setting_text
from bench_runner.status import Status
from bench_runner.store.differences import MAIN_SETTINGS, in_sections, settings_of, varying_keys, varying_paths
from bench_runner.store.settings import baseline_in
from bench_runner.store.store import Store

# The keys that are named above a table if all of its rows share them. The model's label is in the title.
_HEADER_KEYS = (
    *("model.name", "model.type", "model.config", "model.sig", "model.checkpoint"),
    *(key for key in MAIN_SETTINGS if key != "model"),
    "suite.replay.batch_sizes",
)
_MAX_NOTES = 20
_STARTED_FIELD = Field[Row]("started (UTC)", lambda row: row["started_at"][:19].replace("T", " "), is_number=False)
_STATUS_FIELD = Field[Row]("status", lambda row: row["status"], is_number=False)


def print_results(
    console: Console, rows: Sequence[Row], store: Store, with_history: bool = False, with_memory: bool = False
) -> None:
    """Prints each section's tables, and then the failures and warnings.

    With `with_history`, the rows are runs of one signature, so their start tells them apart.
    """
    row_label = _STARTED_FIELD if with_history else SIGNATURE_FIELD
    for (model, benchmark, device), section in in_sections(rows).items():
        say(console, section_title(model, benchmark, device), "bold")
        _print_section(console, section, row_label, with_memory)
        say(console)
    _print_notes(console, rows, store)


def _print_section(console: Console, rows: Sequence[Row], row_label: Field[Row], with_memory: bool) -> None:
    varying = varying_keys(rows)
    commits = {commit_text(row) for row in rows if row["run_id"]}
    _print_shared_settings(console, rows[0], varying, commits)

    leading_fields = [row_label, *setting_fields(varying)]
    if len(commits) > 1:
        leading_fields.append(COMMIT_FIELD)
    if any(row["status"] != Status.OK for row in rows):
        leading_fields.append(_STATUS_FIELD)
    plan = cluster_plan(rows)
    _print_figures(console, leading_fields, rows, with_ranks=plan is None)
    if with_memory:
        print_memory(console, [row_label, *setting_fields(varying)], rows)
    _print_runtimes(console, row_label, rows)
    _print_speedups(console, row_label, rows, varying)
    print_by_size(console, [row_label, *setting_fields(varying)], rows)
    if plan:
        _print_cluster_plan(console, plan)


def _print_cluster_plan(console: Console, plan: ClusterPlan) -> None:
    say(console, TITLE.lower(), "dim")
    print_table(console, plan.fields, plan.rows)
    say(console, LEGEND, "dim")
    for note in plan.notes:
        say(console, note)


def _print_shared_settings(console: Console, row: Row, varying: Sequence[str], commits: set[str]) -> None:
    settings = settings_of(row)
    keys = [key for key in _HEADER_KEYS if key not in varying and settings.get(key)]
    if row["benchmark"] == "replay" and row["batch_size"] == 1 and "batch_size" in keys:
        keys.remove("batch_size")  # which is the default, and need not be that of its calls
    words = [f"{key}={setting_text(settings[key])}" for key in keys]
    if len(commits) == 1:
        words += [f"at commit {commit}" for commit in commits if commit]
    if words:
        say(console, " ".join(words), "dim")


def _print_figures(
    console: Console, leading_fields: Sequence[Field[Row]], rows: Sequence[Row], with_ranks: bool
) -> None:
    if rows[0]["benchmark"] == "collate":
        print_table(console, [*leading_fields, *FIGURES, *COLLATE_FIGURES], rows)
        return
    rows_with_loader = [row for row in rows if row["loader_startup_s"] is not None]
    main_figures = list(FIGURES)
    if rows_with_loader:  # Their stages get a table of their own.
        main_figures = [field for field in FIGURES if field not in STAGE_FIGURES]
    if len({row["parameters"] for row in rows} - {None}) > 1:
        main_figures = [*MODEL_FIGURES, *main_figures]
    if with_ranks:
        main_figures += RANK_FIGURES
    print_table(console, [*leading_fields, *main_figures, *added_fields(rows)], rows)

    for title, figures in (("a step's stages", STAGE_FIGURES), ("the loader, for each batch", LOADER_FIGURES)):
        if any(field.text(row) for field in figures for row in rows_with_loader):
            say(console, title, "dim")
            paths = setting_fields(varying_paths(rows_with_loader))
            print_table(console, [leading_fields[0], *paths, *figures], rows_with_loader)


def _print_runtimes(console: Console, row_label: Field[Row], rows: Sequence[Row]) -> None:
    in_runtime = [row for row in rows if row["compute_type"] or row["provider"]]
    if in_runtime:
        say(console, "what ran", "dim")
        print_table(console, [row_label, *setting_fields(["precision", "optimize"]), *RUNTIME_FIGURES], in_runtime)


def _print_speedups(console: Console, row_label: Field[Row], rows: Sequence[Row], varying: Sequence[str]) -> None:
    compared = [row for row in rows if row["verdict"] or row["verification"]]
    if not compared:
        return
    say(console, f"against {baseline_text(compared)}", "dim")
    varying_among_compared = set(varying_keys(compared))
    compared_keys = (*SETTING, *(key for row in compared for key in row["variant"] or ()))
    keys = [key for key in varying if key in varying_among_compared or tree.is_under(key, compared_keys)]
    print_table(console, [row_label, *setting_fields(keys), *SPEEDUP_FIGURES], compared)


def baseline_text(rows: Sequence[Row]) -> str:
    """The rows' baseline as overrides, if they all have the same one."""
    baselines = {_baseline_overrides(row) for row in rows}
    return baselines.pop() if len(baselines) == 1 else "each row's baseline"


def _baseline_overrides(row: Row) -> str:
    baseline = baseline_in(row)
    keys = [key for key in (*SETTING, "batch_size", "chunk_size") if getattr(baseline, key)]
    values = [(key, getattr(baseline, key)) for key in keys]
    values += without_unset_step_settings(baseline.first_values or {}).items()
    return " ".join(f"{key}={setting_text(value)}" for key, value in values)


def _print_notes(console: Console, rows: Sequence[Row], store: Store) -> None:
    notes = [note for note in causes_and_warnings(rows) if note.kind != Status.CANCELLED]
    for note in notes[:_MAX_NOTES]:
        if note.kind == WARNING:
            say(console, f"{note.subject}: warning: {note.message}")
        else:
            say(console, f"{note.subject}: {failure_note(note.rows[0], store)}")
    if len(notes) > _MAX_NOTES:
        say(console, f"{len(notes) - _MAX_NOTES} more are in the error and warnings columns.")


def print_plan(console: Console, rows: Sequence[Row]) -> None:
    """Prints a line for each planned experiment."""
    by_position: dict[int, list[Row]] = {}
    for row in rows:
        by_position.setdefault(row["position"], []).append(row)

    def benchmarks(first_row: Row) -> str:
        return ",".join(row["benchmark"] for row in by_position[first_row["position"]])

    first_rows = [experiment_rows[0] for experiment_rows in by_position.values()]
    settings = setting_fields(main_and_varying_keys(first_rows))
    print_table(console, [SIGNATURE_FIELD, *settings, Field("benchmarks", benchmarks, is_number=False)], first_rows)
