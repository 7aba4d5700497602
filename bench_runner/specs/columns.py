"""The columns of results.parquet. This one table gives the schema and the reference in docs/reference/columns.md."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Literal, get_args

Kind = Literal["text", "int", "float", "bool", "time", "json"]


ByColumn = dict[str, Any]


@dataclass(frozen=True)
class Column:
    name: str  # It ends in its unit. Tables write those in `_s` and `_bytes` as times and sizes.
    kind: Kind
    meaning: str
    is_key: bool = False  # of the config, which has its values

    def __post_init__(self) -> None:
        if not (self.is_key or self.name.isidentifier()) or self.kind not in get_args(Kind):
            raise ValueError(f"the column {self.name} needs a plain name, and a kind of {', '.join(get_args(Kind))}")

    def takes(self, value: object) -> bool:
        if self.kind == "time" and isinstance(value, str):
            try:
                return datetime.fromisoformat(value).tzinfo is not None
            except ValueError:
                return False
        if value is None or self.kind == "json":
            return True
        if isinstance(value, bool | str):
            return self.kind == ("text" if isinstance(value, str) else "bool")
        if self.kind == "int":
            return isinstance(value, int | float) and value % 1 == 0 and -(2**63) <= value < 2**63
        return self.kind == "float" and isinstance(value, int | float)


def _columns(*rows: tuple[str, Kind, str]) -> tuple[Column, ...]:
    return tuple(Column(*row) for row in rows)


IDENTITY = _columns(
    ("signature", "text", "The experiment."),
    ("run_id", "text", "The run, as `sweep.position.attempt`. Null in a `cancelled` row."),
    ("sweep_id", "text", "The sweep."),
    ("sweep_name", "text", "The sweep's `name`."),
    ("position", "int", "The experiment's place in the sweep's plan, from 0."),
    ("started_at", "time", "When the benchmark started, in UTC."),
    ("benchmark", "text", "Which benchmark of the suite this row holds."),
    ("status", "text", "How it ended."),
    ("error", "text", "The cause, if the status is not `ok`."),
    ("warnings", "text", "What to know before using the figures, one warning a line."),
    ("imported_from", "text", "The file that `import` took this row from. Null in the store's own rows."),
    ("config", "json", "The resolved config, which is enough to replay the experiment."),
)
SETTINGS = _columns(
    ("model", "text", "The model's name."),
    ("batch_size", "int", "This benchmark's batch size."),
    ("chunk_size", "text", "This benchmark's chunk size as written, or the model's own."),
    ("chunk_samples", "int", "For audio, the chunk's length in samples."),
    ("input_shape", "json", "The shape that the model was given on one rank; for several inputs, a list of shapes."),
    ("output_shape", "json", "The shape that it returned, in `inference`; that of the stems, in `track`."),
    ("output_has_infinity", "bool", "Whether the output of `inference` held infinities, as masked logits do."),
    ("precision", "text", "The precision."),
    ("optimize", "text", "The optimize mode."),
    ("variant", "json", "Its variants and step settings, where they differ from the baseline's."),
    ("cudnn_benchmark", "bool", "Whether cuDNN's autotuning was on."),
    ("threads", "int", "The CPU threads that PyTorch used."),
    ("seed", "int", "The seed."),
    ("data", "text", "The kind of data."),
    ("world_size", "int", "The ranks that ran this benchmark."),
)
MODEL = _columns(
    ("parameters", "int", "The model's parameters."),
    ("trainable_parameters", "int", "Those that take a gradient."),
    ("parameters_without_gradient", "int", "In training, those of them that got none."),
    ("model_bytes", "int", "The size of its parameters and buffers in this precision."),
    ("dtype", "text", "The type of its parameters."),
    ("weights", "text", "`random`, `checkpoint`, `pretrained`, `partial`, or `factory` for a custom model's own."),
    ("seeded_weights", "float", "The share of a factory's weights that change with the seed, where that matters."),
    ("weight_set", "text", "The set of weights that was taken, if the checkpoint has several and none was chosen."),
    ("other_weight_sets", "json", "The others."),
    ("checkpoint_mismatch", "json", "With `model.strict=false`, the keys that did not match."),
    ("example_hash", "text", "A hash of the values that `model.example` gave."),
    ("source_hash", "text", "A hash of `source_files`."),
    ("source_files", "json", "A hash of each Python module that makes up the model."),
)
TIME = _columns(
    ("time_s", "float", "The median time of a step; where a benchmark reads data, the mean."),
    ("time_low_s", "float", "The lower end of its 95% interval. Null with one process."),
    ("time_high_s", "float", "The upper end."),
    ("time_mean_s", "float", "The mean of all samples."),
    ("time_std_s", "float", "Their standard deviation."),
    ("time_min_s", "float", "The shortest."),
    ("time_max_s", "float", "The longest."),
    ("time_p90_s", "float", "The 90th percentile."),
    ("time_p99_s", "float", "The 99th percentile. With under 100 samples it is close to the longest."),
    ("samples", "int", "The timed steps, over all processes."),
    ("processes", "int", "The processes that they were taken in."),
    ("warmup_steps", "int", "The untimed steps of the first process."),
    ("throughput", "float", "Items a second, on all ranks together. A whole track is one item."),
    ("queued_time_s", "float", "On a GPU, a step's time in a loop that never waits. Advice goes by `time_s`."),
    ("queued_throughput", "float", "The items a second that this comes to."),
    ("keeps_growing", "bool", "Whether each step is slower or holds more than the last. There is then no speed-up."),
    ("realtime_factor", "float", "Seconds of audio processed in a second. Higher is faster."),
    ("new_tokens", "int", "In `generate`, the tokens that a step generates for each item."),
    ("first_token_s", "float", "The time to the first of them."),
    ("next_token_s", "float", "That for each further one."),
    ("tokens_per_s", "float", "The new tokens of the whole batch, over `time_s`."),
    ("track_s", "float", "The length of the track."),
    ("time_limit_s", "float", "The track's time limit."),
    ("time_limit_met", "bool", "Whether `time_s` is within it."),
    ("time_margin_s", "float", "The limit less `time_s`."),
    ("forward_s", "float", "The time of the forward pass, in training. In our step that includes the loss."),
    ("backward_s", "float", "That of the backward pass."),
    ("optimizer_s", "float", "That of the update. Null with no optimizer."),
    ("other_s", "float", "In your own step, all that lies outside the model and those two: the loss, or logging."),
    ("own_step", "text", "The user's training step, if that ran in place of ours."),
    ("optimizers", "json", "The class of each optimizer that it stepped."),
    ("batch_norm_layers", "int", "In training, the layers that take statistics over the batch."),
    ("checkpointed_blocks", "json", "With checkpointing, how many blocks of each class run again."),
    ("skipped_steps", "int", "Timed fp16 steps whose update was skipped because a gradient overflowed."),
    ("loss_scale", "float", "The fp16 loss scale after the last step."),
    ("compile_s", "float", "The time that tracing, compiling or a runtime's own build added, with an empty cache."),
    ("compiled_graphs", "int", "The graphs that `torch.compile` compiled."),
    ("compiled_blocks", "json", "In `compile_regional`, how many blocks of each class share them."),
    ("graph_breaks", "int", "The graph breaks of `torch.compile`."),
    ("recompiles", "int", "Graphs compiled during the timed steps."),
    ("recompile_limit_hit", "bool", "Whether part of the model ran eagerly after too many recompiles."),
    ("cuda_graph_skips", "int", "In a mode with CUDA graphs, the compiled graphs that ran without one."),
    ("artifact", "text", "With `save_artifact=true`, the file with the mode's program."),
    ("elapsed_s", "float", "How long the whole benchmark took."),
)
RUNTIME = _columns(
    ("runtime_version", "text", "The version of the runtime; in `aot`, of PyTorch."),
    ("provider", "text", "Its back end, such as `CPUExecutionProvider`."),
    ("compute_type", "text", "In a runtime or int8, the types that the layers really compute in, commonest first."),
    ("layers_by_type", "json", "How many convolutions and matrix products compute in each."),
    ("runtime_share", "float", "The share of the timed steps that ran in the runtime."),
    ("torch_operators", "json", "The operators that it could not take, each with a line of the model that calls it."),
    ("export_s", "float", "The time that exporting took, whichever experiment did it."),
    ("export_reused", "bool", "Whether an earlier one had done it."),
    ("quantize_s", "float", "The time of calibrating, quantizing and searching for `float_layers`."),
    ("calibrated_on", "text", "In int8: `data`, `verify.input`, `suite.track.file` or `noise`."),
    ("float_layers", "json", "The layers that were kept in float to meet the tolerance, the most sensitive first."),
)
MEMORY = _columns(
    ("peak_memory_bytes", "int", "The peak in a step, with weights, optimizer state and inputs."),
    ("memory_method", "text", "How it was measured: `allocator`, or for a runtime `resident` or `driver`."),
    ("step_memory_bytes", "int", "The part of that peak which the step itself added. Null in a runtime."),
    ("memory_parts", "json", "The [parts](memory.md#the-parts-of-a-peak) of the peak, which sum to it."),
    ("activations_by_module", "json", "The activations among them, by the module that made them."),
    ("peak_at", "text", "The operator and the module in which the peak is reached."),
    ("memory_growth_bytes", "int", "What each step adds to the tensors that are kept for good."),
    ("reserved_memory_bytes", "int", "On CUDA, the peak with the allocator's cache."),
    ("context_memory_bytes", "int", "On CUDA, what the process holds on the card outside the allocator."),
    ("track_memory_bytes", "int", "The track and its stems, on the host. The peak leaves them out. Null in a stream."),
    ("resident_memory_bytes", "int", "The peak resident set of the first process, with its libraries."),
    ("loader_memory_bytes", "int", "What the loader's workers held for themselves after the timed steps."),
    ("host_memory_bytes", "int", "The whole job on the host: those two together, for all ranks."),
    ("process_memory_bytes", "int", "The same for one rank, less what exporting, quantizing and compiling took."),
    (
        "unseen_memory_bytes",
        "int",
        "The part of the peak that torch's allocator does not hold: an `aot` program's weights.",
    ),
    ("predicted_largest_batch", "int", "In an `oom` row, the largest batch that is predicted to fit. It was not run."),
    ("predicted_largest_chunk", "text", "If no batch is, the largest chunk for the smallest batch."),
)
LOADING = _columns(
    ("data_items", "int", "The items in the data set, or in `validate` its tracks."),
    ("items", "int", "Those that the timed steps took."),
    ("workers", "int", "The loader's workers."),
    ("data_wait_s", "float", "The time in a step that the device waited for the loader."),
    ("transfer_s", "float", "That of copying the batch to the device."),
    ("augment_s", "float", "That of normalising, augmenting and mixing it there."),
    ("read_s", "float", "The time that a worker took to read and decode a batch's items."),
    ("transform_s", "float", "To transform them. Null if that cannot be told from the reading."),
    ("collate_s", "float", "To collate them."),
    ("by_worker", "json", "Those three for each worker, with its batches and items."),
    ("prefetch_load_s", "float", "The time that the prefetcher waited for a batch."),
    ("prefetch_copy_s", "float", "That of its copy to the device."),
    ("loader_startup_s", "float", "From starting the loader to its first batch."),
    ("loader_s", "float", "In `pipeline`, the loader's time for a batch with no model."),
    ("compute_s", "float", "The step's time with no loader, on a batch that is on the device."),
    ("compute_throughput", "float", "The items a second that this comes to. `throughput` is the effective speed."),
    ("loader_overhead", "float", "`max(0, loader_s - compute_s) / compute_s`."),
    ("bottleneck", "text", "`data`, `transfer`, `augmentation` or `compute`."),
    ("epoch_s", "float", "The time of an epoch."),
    ("epoch_kind", "text", "`measured`, or `projected` as `epoch_start_s + epoch_steps * time_s`."),
    ("epoch_steps", "int", "Its steps."),
    ("epoch_start_s", "float", "The wait for a later epoch's first batch."),
    ("by_epoch", "json", "Each trained epoch's steps, items, time and mean loss, and whether it was whole."),
)
QUALITY = _columns(
    ("first_loss", "float", "In `pipeline`, the loss of the first step."),
    ("loss", "float", "The mean loss of its last ten steps or its last epoch; in `validate`, of the data set."),
    ("gradient_norm", "float", "In separation or with clipping, the last step's, before clipping."),
    ("quantized_size_bytes", "int", "With DiffQ, its estimate of the model's size after the last step."),
    ("sdr_db", "float", "The mean SDR over sources and tracks."),
    ("sdr_by_source", "json", "The mean of each source."),
    ("sdr_by_track", "json", "That of each source of each track."),
    ("cut_tracks", "int", "The tracks that were longer than `suite.validate.max_length`."),
    ("top1_accuracy", "float", "The share of images whose class is right."),
    ("miou", "float", "The mean intersection over union, of the classes that occur or are predicted."),
    ("iou_by_class", "json", "That of each class."),
    ("validation_s", "float", "The timed steps of the whole pass, on the slowest rank."),
)
PROFILE = _columns(
    ("trace", "text", "With `profile=true`, the file to open in Perfetto."),
    (
        "top_operators",
        "json",
        "The leaders by time and by memory, each with its calls, own time and allocations in a step.",
    ),
    ("top_modules", "json", "The same for the modules' forward passes, less their children. Null unless eager."),
    ("flops", "float", "A step's operations in products, convolutions, attention, RNNs and FFTs. A multiply-add is 2."),
    ("flops_per_s", "float", "What the timed steps achieved."),
    ("flops_partial", "bool", "Whether both are too low, because such an operator has no formula."),
    ("uncounted_operators", "json", "Those operators."),
)
RANKS = _columns(
    ("rank_memory_bytes", "json", "Each rank's peak. `peak_memory_bytes` is the largest."),
    ("one_rank_time_s", "float", "The step of one rank alone, with the batch that each has here."),
    ("scaling_efficiency", "float", "The throughput over `world_size` times that rank's. The two are not paired."),
)
TELEMETRY = _columns(
    ("gpu_temperature_c", "float", "The mean over the timed steps, like the next ten."),
    ("gpu_utilization_percent", "float", "The share of the time that a kernel ran."),
    ("gpu_memory_utilization_percent", "float", "That in which the card's memory was read or written."),
    ("gpu_memory_total_bytes", "float", "The card's memory."),
    ("gpu_memory_used_bytes", "float", "What all processes held of it."),
    ("gpu_memory_free_bytes", "float", "What was free."),
    ("gpu_clock_mhz", "float", "The clock of its cores."),
    ("gpu_memory_clock_mhz", "float", "That of its memory."),
    ("gpu_power_w", "float", "The whole card's power."),
    ("cpu_load_percent", "float", "The share of the whole machine's CPU time that was in use."),
    ("io_wait_percent", "float", "That which was idle while waiting for a disk."),
    ("telemetry", "json", "The `mean`, `std`, `min`, `max` and `count` of each of these."),
    ("energy_per_item_j", "float", "The card's energy for each item."),
    ("throttled", "bool", "Whether heat, a power brake or a hardware slowdown held the clocks down."),
    ("power_capped", "bool", "Whether the power limit did, which is usual under full load."),
    ("gpu_shared", "bool", "Whether another process computed on the card."),
    ("cpu_shared", "bool", "Whether another program kept the measured cores busy."),
)
SPEEDUP = _columns(
    ("is_baseline", "bool", "Whether this is the baseline itself, which has no speed-up."),
    ("baseline_status", "text", "How the baseline ran alone. Unless that is `ok`, there is no speed-up."),
    ("speedup", "float", "The baseline's time over this one's, for the same work."),
    ("speedup_low", "float", "The lower end of its 99% interval. Null with one pair."),
    ("speedup_high", "float", "The upper end."),
    ("improvement_percent", "float", "The share of the baseline's time that is saved."),
    ("verdict", "text", "`faster`, `slower`, `same` or `inconclusive`."),
    ("paired", "bool", "False if whole processes had to alternate. `warnings` then says why."),
    ("pairs", "int", "The pairs of processes."),
    ("baseline_time_s", "float", "The baseline's median step while it was paired."),
    ("memory_saved_bytes", "int", "The baseline's peak less this one's."),
    (
        "break_even_steps",
        "int",
        "The steps after which the time saved has paid for exporting, quantizing and compiling.",
    ),
)
VERIFICATION = _columns(
    (
        "verification",
        "text",
        "`passed`, `partial`, `loss_only`, `failed`, `blind`, `noise_only`, `screened`, `unstable` or `skipped`.",
    ),
    (
        "guarded_lines",
        "json",
        "The lines at which Python read a tensor's value, which the program holds for one answer.",
    ),
    ("verified_on", "text", "What the check rests on, such as `noise and random weights`."),
    ("verified_batch_size", "int", "Smaller than `batch_size` if eager fp32 did not fit."),
    ("verified_items", "int", "For int8 or a limit such as `verify.min_cosine`, the samples that were compared."),
    ("verified_classes", "int", "The different labels among them."),
    ("verified_with_made_up_weights", "bool", "Whether it was repeated with weights under which more can be seen."),
    ("verified_share", "float", "The share of the parameters in use whose layers the check can see."),
    ("unseen_layers", "json", "The layers that it cannot."),
    ("relative_error", "float", "The norm of the difference over that of the reference; in `train`, of gradients."),
    ("tolerance", "float", "The most that it may be."),
    ("loss_error", "float", "In `train`, the relative error of the loss."),
    ("output_error", "float", "In `train`, that of the worst output."),
    ("update_error", "float", "That of the weights' change, for your own step or another optimizer."),
    ("update_rounding", "float", "The error that bf16 weights add to an update, since they are too coarse to hold it."),
    ("randomness", "text", "How dropout was verified: `exactly`, or `by amount` if the sides drew other numbers."),
    ("self_error", "float", "That between two eager runs. It is measured when the tolerance is passed."),
    ("max_abs_diff", "float", "The largest difference of an element."),
    ("mean_abs_diff", "float", "The mean difference."),
    ("output_min", "float", "The smallest element of the verified output or gradients."),
    ("output_max", "float", "The largest."),
    (
        "snr_db",
        "float",
        "For audio and lossy settings, the reference's energy over the difference's. Null if they are identical.",
    ),
    ("label_agreement", "float", "The share of the labels of items, pixels or tokens that agree."),
    ("label_agreement_with_ties", "float", "The same with near ties counted as right. By default int8 goes by it."),
    ("worst_class_agreement", "float", "The least agreement of a class with 20 labels or more, one of them forgiven."),
    ("worst_class_agreement_with_ties", "float", "The same with near ties counted as right."),
    ("label_gap", "float", "How far below its own label eager fp32 scores a changed one, at most, over the top score."),
    ("verified_labels", "int", "The labels that were compared."),
    ("worst_stem_snr_db", "float", "The SNR of the stem that differs most."),
    ("cosine_similarity", "float", "For int8 or such a limit, that of the main output, as a mean over the items."),
    ("shared_weights", "float", "For a variant, the share of its parameters that the check took from the first value."),
)
ENVIRONMENT = _columns(
    ("device", "text", "`cpu` or `cuda:N`."),
    ("device_name", "text", "The GPU's or CPU's model."),
    ("device_uuid", "text", "The GPU's UUID."),
    ("device_memory_bytes", "int", "The GPU's memory."),
    ("has_tf32", "bool", "Whether the GPU can compute fp32 products in TF32, as NVIDIA's can from Ampere on."),
    ("hostname", "text", "The machine."),
    ("cpu_name", "text", "Its CPU."),
    ("cpu_count", "int", "The cores that the job could use."),
    ("platform", "text", "Its operating system."),
    ("python_version", "text", "The version of Python."),
    ("torch_version", "text", "That of PyTorch."),
    ("cuda_version", "text", "That of the CUDA which PyTorch was built with."),
    ("cudnn_version", "int", "That of cuDNN."),
    ("driver_version", "text", "That of NVIDIA's driver."),
    ("bench_runner_version", "text", "That of bench-runner."),
    ("libraries", "json", "Those of the installed model libraries and plug-ins."),
    ("git_commit", "text", "The commit of the checkout that holds the model's code, or else `workdir`."),
    ("git_dirty", "bool", "Whether a tracked file there differed from that commit."),
)
PLACEMENT = _columns(
    ("cuda_visible_devices", "text", "The `CUDA_VISIBLE_DEVICES` that the workers had."),
    ("slurm_job_id", "text", "The SLURM job that the run was part of, as `squeue` names it."),
    ("slurm_node", "text", "Its first node."),
    ("slurm_nodes", "text", "All of its nodes."),
    ("slurm_gpus", "text", "The indices on that node of the GPUs that it was given."),
    ("slurm_partition", "text", "Its partition."),
    ("slurm_constraint", "text", "The `launcher.constraint` that it was submitted with."),
    ("slurm_restarts", "int", "How often it had been requeued."),
    ("snapshot", "text", "The copy of your code that `reproduce --snapshot` runs. Null if there is no such code."),
)

PLUGINS = _columns(
    ("added_columns", "json", "The type and meaning of each further column that a plug-in gave this row."),
)

SECTIONS = {
    "Identity": IDENTITY,
    "Settings": SETTINGS,
    "Model": MODEL,
    "Time": TIME,
    "Runtimes and int8": RUNTIME,
    "Memory": MEMORY,
    "Loading": LOADING,
    "Loss and quality": QUALITY,
    "Profile": PROFILE,
    "Ranks": RANKS,
    "Telemetry": TELEMETRY,
    "Speed-up": SPEEDUP,
    "Verification": VERIFICATION,
    "Environment": ENVIRONMENT,
    "Placement": PLACEMENT,
    "Plug-ins": PLUGINS,
}
COLUMNS = {column.name: column for section in SECTIONS.values() for column in section}

SAMPLE_COLUMNS = _columns(
    ("signature", "text", "The experiment."),
    ("run_id", "text", "With `benchmark`, the row of results.parquet that this sample belongs to."),
    ("benchmark", "text", "The benchmark."),
    (
        "stage",
        "text",
        "`step` for the whole step, a part of it such as `forward`, or a speed-up's `paired` or `paired_baseline`.",
    ),
    ("process", "int", "Which process took it, from 0."),
    ("iteration", "int", "Its place among that process's timed steps, from 0."),
    ("time_s", "float", "The time."),
)
TELEMETRY_COLUMNS = (
    *SAMPLE_COLUMNS[:3],
    *_columns(
        ("metric", "text", "One of the telemetry columns."),
        ("time_s", "float", "When it was read, in seconds from the benchmark's start."),
        ("value", "float", "The reading."),
    ),
)


def added_columns(rows: Iterable[ByColumn]) -> dict[str, Column]:
    """Those that plug-ins gave these rows. A row declares its own, so it opens without the plug-in."""
    declared = (Column(name, *rest) for row in rows for name, rest in (row.get("added_columns") or {}).items())
    return joined(declared)


def joined(columns: Iterable[Column]) -> dict[str, Column]:
    """By name. One that was declared with two types gets a type that holds both."""
    found: dict[str, Column] = {}
    for column in columns:
        if found.setdefault(column.name, column).kind != column.kind:
            kinds = {found[column.name].kind, column.kind}
            wider: Kind = "float" if kinds == {"int", "float"} else "text"
            found[column.name] = replace(found[column.name], kind=wider if column.is_key else "json")
    return {name: found[name] for name in sorted(found) if name not in COLUMNS}


def set_up_time_s(row: ByColumn) -> float:
    """All that a setting costs before its first step."""
    return sum(row.get(name) or 0.0 for name in ("export_s", "quantize_s", "compile_s"))
