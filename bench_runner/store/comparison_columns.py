"""The columns of comparisons.parquet, which are also the keys of `compare --format json`."""

from bench_runner.core.columns import COLUMNS, Column

OF_EACH_SIDE = (
    *(COLUMNS[name] for name in ("signature", "model", "status", "error")),
    Column("time_s", "float", "The time of its step."),
    *(COLUMNS[name] for name in ("peak_memory_bytes", "threads", "git_commit", "git_dirty")),
    Column("ref", "text", "What `--a-ref` or `--b-ref` was given."),
    Column("code", "text", "The checkout that it was to run, unless that was a commit."),
    Column("imported", "json", "The file of each of your modules that it imported."),
    *(COLUMNS[name] for name in ("source_hash", "device_name", "hostname", "python_version", "torch_version")),
)
OF_BOTH = (
    Column("comparison_id", "text", "Names a live comparison."),
    Column("started_at", "time", "When it started, in UTC."),
    Column("benchmark", "text", "The benchmark."),
    Column("ratio", "float", "B's time over A's."),
    Column("ratio_low", "float", "The lower end of its interval."),
    Column("ratio_high", "float", "The upper end."),
    Column("typical_ratio", "float", "Where a few slow steps make `ratio`: that of the typical step."),
    Column("verdict", "text", "What B is: `faster`, `slower`, `same` or `inconclusive`."),
    Column("ruled_out", "float", "The share beyond which a slowdown is ruled out."),
    Column("paired", "bool", "Whether the two took turns."),
    Column("pairs", "int", "The pairs of processes."),
    Column("pair_ratios", "json", "Each one's ratio."),
    Column("memory_ratio", "float", "B's peak over A's."),
    Column("fail_above", "float", "The gate's limit."),
    Column("gate", "text", "With a limit: `passed`, `failed` or `undecided`."),
    Column("regressions", "json", "What failed it."),
    Column("culprits", "json", "The modules and operators that account for a regression."),
    Column("differences", "json", "What differs in config, environment and source."),
    Column("notes", "json", "What to know before using the figures."),
)
COMPARISON_COLUMNS = {column.name: column for column in OF_BOTH} | {
    f"{column.name}_{side}": Column(f"{column.name}_{side}", column.kind, column.meaning)
    for column in OF_EACH_SIDE
    for side in "ab"
}
