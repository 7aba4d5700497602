"""A row: one benchmark of one experiment, with a typed key for each standard column of results.parquet.

This is the one definition of those columns. `columns.py` derives the parquet schema and the manual's reference from it.
"""

from typing import Annotated, Any, Literal, TypeAlias, TypedDict

from bench_runner.core.tree import Tree

# Marks a column that every `ok` row has, and that a failed row may lack. As with typeshed's alias of this name, mypy
# checks each use of the value, and asks for no test against None.
MaybeNone: TypeAlias = Any
IsoTime = Annotated[str, "time"]
CheckOutcome = Literal[
    "passed", "partial", "loss_only", "failed", "blind", "noise_only", "screened", "unstable", "skipped"
]
Verdict = Literal["faster", "slower", "same", "inconclusive"]
WeightsOrigin = Literal["random", "checkpoint", "pretrained", "partial", "factory"]


class IdentityColumns(TypedDict, total=False):
    signature: Annotated[str, "The experiment."]
    run_id: Annotated[str | MaybeNone, "The run, as `sweep.position.attempt`. Null in a `cancelled` row."]
    sweep_id: Annotated[str | MaybeNone, "The sweep."]
    sweep_name: Annotated[str | None, "The sweep's `name`."]
    position: Annotated[int | MaybeNone, "The experiment's place in the sweep's plan, from 0."]
    started_at: Annotated[IsoTime | MaybeNone, "When the benchmark started, in UTC."]
    benchmark: Annotated[str, "Which benchmark of the suite this row holds."]
    status: Annotated[str, "How it ended."]
    error: Annotated[str | None, "The cause, if the status is not `ok`."]
    cause: Annotated[
        str | None,
        "The kind of failure, where a program can act on it: `machine`, `plugin`, `killed`, `lost_peer`, "
        "`perhaps_oom`, `data_dependent_branch`.",
    ]
    warnings: Annotated[str | None, "What to know before using the figures, one warning a line."]
    imported_from: Annotated[str | None, "The file that `import` took this row from. Null in the store's own rows."]
    config: Annotated[Tree, "The resolved config, which is enough to replay the experiment."]


class SettingColumns(TypedDict, total=False):
    model: Annotated[str, "The model's name."]
    batch_size: Annotated[int, "This benchmark's batch size."]
    chunk_size: Annotated[str | None, "This benchmark's chunk size as written, or the model's own."]
    chunk_samples: Annotated[int | None, "For audio, the chunk's length in samples."]
    input_shape: Annotated[Any, "The shape that the model was given on one rank; for several inputs, a list of shapes."]
    output_shape: Annotated[Any, "The shape that it returned, in `inference`; that of the stems, in `track`."]
    output_has_infinity: Annotated[
        bool | None, "Whether the output of `inference` held infinities, as masked logits do."
    ]
    precision: Annotated[str, "The precision."]
    optimize: Annotated[str, "The optimize mode."]
    variant: Annotated[dict[str, Any] | None, "Its variants and step settings, where they differ from the baseline's."]
    cudnn_benchmark: Annotated[bool, "Whether cuDNN's autotuning was on."]
    threads: Annotated[int | MaybeNone, "The CPU threads that PyTorch used."]
    seed: Annotated[int, "The seed."]
    data: Annotated[str, "The kind of data."]
    world_size: Annotated[int | MaybeNone, "The ranks that ran this benchmark."]


class ModelColumns(TypedDict, total=False):
    parameters: Annotated[int | None, "The model's parameters."]
    trainable_parameters: Annotated[int | None, "Those that take a gradient."]
    parameters_without_gradient: Annotated[int | None, "In training, those of them that got none."]
    model_bytes: Annotated[int | None, "The size of its parameters and buffers in this precision."]
    dtype: Annotated[str | None, "The type of its parameters."]
    weights: Annotated[
        WeightsOrigin | MaybeNone,
        "`random`, `checkpoint`, `pretrained`, `partial`, or `factory` for a custom model's own.",
    ]
    seeded_weights: Annotated[
        float | None, "The share of a factory's weights that change with the seed, where that matters."
    ]
    weight_set: Annotated[
        str | None, "The set of weights that was taken, if the checkpoint has several and none was chosen."
    ]
    other_weight_sets: Annotated[Any, "The others."]
    checkpoint_mismatch: Annotated[Any, "With `model.strict=false`, the keys that did not match."]
    example_hash: Annotated[str | None, "A hash of the values that `model.example` gave."]
    source_hash: Annotated[str | None, "A hash of `source_files`."]
    source_files: Annotated[dict[str, str] | None, "A hash of each Python module that makes up the model."]


class TimeColumns(TypedDict, total=False):
    time_s: Annotated[float | MaybeNone, "The median time of a step; where a benchmark reads data, the mean."]
    time_low_s: Annotated[float | None, "The lower end of its 95% interval. Null with one process."]
    time_high_s: Annotated[float | None, "The upper end."]
    time_mean_s: Annotated[float | None, "The mean of all samples."]
    time_std_s: Annotated[float | None, "Their standard deviation."]
    time_min_s: Annotated[float | None, "The shortest."]
    time_max_s: Annotated[float | None, "The longest."]
    time_p90_s: Annotated[float | None, "The 90th percentile."]
    time_p99_s: Annotated[float | MaybeNone, "The 99th percentile. With under 100 samples it is close to the longest."]
    samples: Annotated[int | MaybeNone, "The timed steps, over all processes."]
    processes: Annotated[int | MaybeNone, "The processes that they were taken in."]
    warmup_steps: Annotated[int | None, "The untimed steps of the first process."]
    throughput: Annotated[float | MaybeNone, "Items a second, on all ranks together. A whole track is one item."]
    queued_time_s: Annotated[
        float | None, "On a GPU, a step's time in a loop that never waits. Advice goes by `time_s`."
    ]
    queued_throughput: Annotated[float | None, "The items a second that this comes to."]
    keeps_growing: Annotated[
        bool | None, "Whether each step is slower or holds more than the last. There is then no speed-up."
    ]
    realtime_factor: Annotated[float | None, "Seconds of audio processed in a second. Higher is faster."]
    new_tokens: Annotated[int | None, "In `generate`, the tokens that a step generates for each item."]
    first_token_s: Annotated[float | None, "The time to the first of them."]
    next_token_s: Annotated[float | None, "That for each further one."]
    tokens_per_s: Annotated[float | None, "The new tokens of the whole batch, over `time_s`."]
    track_s: Annotated[float | None, "The length of the track."]
    time_limit_s: Annotated[float | None, "The track's time limit."]
    time_limit_met: Annotated[bool | None, "Whether `time_s` is within it."]
    time_margin_s: Annotated[float | None, "The limit less `time_s`."]
    forward_s: Annotated[float | None, "The time of the forward pass, in training. In our step that includes the loss."]
    backward_s: Annotated[float | None, "That of the backward pass."]
    optimizer_s: Annotated[float | None, "That of the update. Null with no optimizer."]
    other_s: Annotated[
        float | None, "In your own step, all that lies outside the model and those two: the loss, or logging."
    ]
    own_step: Annotated[str | None, "The user's training step, if that ran in place of ours."]
    optimizers: Annotated[Any, "The class of each optimizer that it stepped."]
    batch_norm_layers: Annotated[int | None, "In training, the layers that take statistics over the batch."]
    checkpointed_blocks: Annotated[Any, "With checkpointing, how many blocks of each class run again."]
    skipped_steps: Annotated[int | None, "Timed fp16 steps whose update was skipped because a gradient overflowed."]
    loss_scale: Annotated[float | None, "The fp16 loss scale after the last step."]
    compile_s: Annotated[
        float | None, "The time that tracing, compiling or a runtime's own build added, with an empty cache."
    ]
    compiled_graphs: Annotated[int | None, "The graphs that `torch.compile` compiled."]
    compiled_blocks: Annotated[Any, "In `compile_regional`, how many blocks of each class share them."]
    graph_breaks: Annotated[int | None, "The graph breaks of `torch.compile`."]
    recompiles: Annotated[int | None, "Graphs compiled during the timed steps."]
    recompile_limit_hit: Annotated[bool | None, "Whether part of the model ran eagerly after too many recompiles."]
    cuda_graph_skips: Annotated[int | None, "In a mode with CUDA graphs, the compiled graphs that ran without one."]
    artifact: Annotated[str | None, "With `save_artifact=true`, the file with the mode's program."]
    elapsed_s: Annotated[float | MaybeNone, "How long the whole benchmark took."]


class RuntimeColumns(TypedDict, total=False):
    runtime_version: Annotated[str | None, "The version of the runtime; in `aot`, of PyTorch."]
    provider: Annotated[str | None, "Its back end, such as `CPUExecutionProvider`."]
    compute_type: Annotated[
        str | None, "In a runtime or int8, the types that the layers really compute in, commonest first."
    ]
    layers_by_type: Annotated[dict[str, int] | None, "How many convolutions and matrix products compute in each."]
    runtime_share: Annotated[float | None, "The share of the timed steps that ran in the runtime."]
    torch_operators: Annotated[
        Any, "The operators that it could not take, each with a line of the model that calls it."
    ]
    export_s: Annotated[float | None, "The time that exporting took, whichever experiment did it."]
    export_reused: Annotated[bool | None, "Whether an earlier one had done it."]
    quantize_s: Annotated[float | None, "The time of calibrating, quantizing and searching for `float_layers`."]
    calibrated_on: Annotated[str | None, "In int8: `data`, `verify.input`, `suite.track.file` or `noise`."]
    float_layers: Annotated[
        list[str] | None, "The layers that were kept in float to meet the tolerance, the most sensitive first."
    ]


class MemoryColumns(TypedDict, total=False):
    peak_memory_bytes: Annotated[int | None, "The peak in a step, with weights, optimizer state and inputs."]
    memory_method: Annotated[str | None, "How it was measured: `allocator`, or for a runtime `resident` or `driver`."]
    step_memory_bytes: Annotated[int | None, "The part of that peak which the step itself added. Null in a runtime."]
    memory_parts: Annotated[
        dict[str, int] | None, "The [parts](memory.md#the-parts-of-a-peak) of the peak, which sum to it."
    ]
    activations_by_module: Annotated[dict[str, int] | None, "The activations among them, by the module that made them."]
    peak_at: Annotated[str | None, "The operator and the module in which the peak is reached."]
    memory_growth_bytes: Annotated[int | None, "What each step adds to the tensors that are kept for good."]
    reserved_memory_bytes: Annotated[int | None, "On CUDA, the peak with the allocator's cache."]
    context_memory_bytes: Annotated[int | None, "On CUDA, what the process holds on the card outside the allocator."]
    track_memory_bytes: Annotated[
        int | None, "The track and its stems, on the host. The peak leaves them out. Null in a stream."
    ]
    resident_memory_bytes: Annotated[int | None, "The peak resident set of the first process, with its libraries."]
    loader_memory_bytes: Annotated[int | None, "What the loader's workers held for themselves after the timed steps."]
    host_memory_bytes: Annotated[int | None, "The whole job on the host: those two together, for all ranks."]
    process_memory_bytes: Annotated[
        int | None, "The same for one rank, less what exporting, quantizing and compiling took."
    ]
    unseen_memory_bytes: Annotated[
        int | None, "The part of the peak that torch's allocator does not hold: an `aot` program's weights."
    ]
    predicted_largest_batch: Annotated[
        int | None, "In an `oom` row, the largest batch that is predicted to fit. It was not run."
    ]
    predicted_largest_chunk: Annotated[str | None, "If no batch is, the largest chunk for the smallest batch."]


class LoadingColumns(TypedDict, total=False):
    data_items: Annotated[int | None, "The items in the data set, or in `validate` its tracks."]
    items: Annotated[int | None, "Those that the timed steps took."]
    workers: Annotated[int | None, "The loader's workers."]
    data_wait_s: Annotated[float | None, "The time in a step that the device waited for the loader."]
    transfer_s: Annotated[float | None, "That of copying the batch to the device."]
    augment_s: Annotated[float | None, "That of normalising, augmenting and mixing it there."]
    read_s: Annotated[float | None, "The time that a worker took to read and decode a batch's items."]
    transform_s: Annotated[float | None, "To transform them. Null if that cannot be told from the reading."]
    collate_s: Annotated[float | None, "To collate them."]
    by_worker: Annotated[Any, "Those three for each worker, with its batches and items."]
    prefetch_load_s: Annotated[float | None, "The time that the prefetcher waited for a batch."]
    prefetch_copy_s: Annotated[float | None, "That of its copy to the device."]
    loader_startup_s: Annotated[float | None, "From starting the loader to its first batch."]
    loader_s: Annotated[float | None, "In `pipeline`, the loader's time for a batch with no model."]
    compute_s: Annotated[float | None, "The step's time with no loader, on a batch that is on the device."]
    compute_throughput: Annotated[
        float | None, "The items a second that this comes to. `throughput` is the effective speed."
    ]
    loader_overhead: Annotated[float | None, "`max(0, loader_s - compute_s) / compute_s`."]
    bottleneck: Annotated[str | None, "`data`, `transfer`, `augmentation` or `compute`."]
    epoch_s: Annotated[float | None, "The time of an epoch."]
    epoch_kind: Annotated[str | None, "`measured`, or `projected` as `epoch_start_s + epoch_steps * time_s`."]
    epoch_steps: Annotated[int | None, "Its steps."]
    epoch_start_s: Annotated[float | None, "The wait for a later epoch's first batch."]
    by_epoch: Annotated[Any, "Each trained epoch's steps, items, time and mean loss, and whether it was whole."]


class QualityColumns(TypedDict, total=False):
    first_loss: Annotated[float | None, "In `pipeline`, the loss of the first step."]
    loss: Annotated[
        float | None, "The mean loss of its last ten steps or its last epoch; in `validate`, of the data set."
    ]
    gradient_norm: Annotated[float | None, "In separation or with clipping, the last step's, before clipping."]
    quantized_size_bytes: Annotated[int | None, "With DiffQ, its estimate of the model's size after the last step."]
    sdr_db: Annotated[float | None, "The mean SDR over sources and tracks."]
    sdr_by_source: Annotated[Any, "The mean of each source."]
    sdr_by_track: Annotated[Any, "That of each source of each track."]
    cut_tracks: Annotated[int | None, "The tracks that were longer than `suite.validate.max_length`."]
    top1_accuracy: Annotated[float | None, "The share of images whose class is right."]
    miou: Annotated[float | None, "The mean intersection over union, of the classes that occur or are predicted."]
    iou_by_class: Annotated[Any, "That of each class."]
    validation_s: Annotated[float | None, "The timed steps of the whole pass, on the slowest rank."]


class ProfileColumns(TypedDict, total=False):
    trace: Annotated[str | None, "With `profile=true`, the file to open in Perfetto."]
    top_operators: Annotated[
        Any, "The leaders by time and by memory, each with its calls, own time and allocations in a step."
    ]
    top_modules: Annotated[Any, "The same for the modules' forward passes, less their children. Null unless eager."]
    flops: Annotated[
        float | None, "A step's operations in products, convolutions, attention, RNNs and FFTs. A multiply-add is 2."
    ]
    flops_per_s: Annotated[float | None, "What the timed steps achieved."]
    flops_partial: Annotated[bool | None, "Whether both are too low, because such an operator has no formula."]
    uncounted_operators: Annotated[Any, "Those operators."]


class RankColumns(TypedDict, total=False):
    rank_memory_bytes: Annotated[Any, "Each rank's peak. `peak_memory_bytes` is the largest."]
    one_rank_time_s: Annotated[float | None, "The step of one rank alone, with the batch that each has here."]
    scaling_efficiency: Annotated[
        float | None, "The throughput over `world_size` times that rank's. The two are not paired."
    ]


class TelemetryColumns(TypedDict, total=False):
    gpu_temperature_c: Annotated[float | None, "The mean over the timed steps, like the next ten."]
    gpu_utilization_percent: Annotated[float | None, "The share of the time that a kernel ran."]
    gpu_memory_utilization_percent: Annotated[float | None, "That in which the card's memory was read or written."]
    gpu_memory_total_bytes: Annotated[float | None, "The card's memory."]
    gpu_memory_used_bytes: Annotated[float | None, "What all processes held of it."]
    gpu_memory_free_bytes: Annotated[float | None, "What was free."]
    gpu_clock_mhz: Annotated[float | None, "The clock of its cores."]
    gpu_memory_clock_mhz: Annotated[float | None, "That of its memory."]
    gpu_power_w: Annotated[float | None, "The whole card's power."]
    cpu_load_percent: Annotated[float | None, "The share of the whole machine's CPU time that was in use."]
    io_wait_percent: Annotated[float | None, "That which was idle while waiting for a disk."]
    telemetry: Annotated[Any, "The `mean`, `std`, `min`, `max` and `count` of each of these."]
    energy_per_item_j: Annotated[float | None, "The card's energy for each item."]
    throttled: Annotated[bool | None, "Whether heat, a power brake or a hardware slowdown held the clocks down."]
    power_capped: Annotated[bool | None, "Whether the power limit did, which is usual under full load."]
    gpu_shared: Annotated[bool | None, "Whether another process computed on the card."]
    cpu_shared: Annotated[bool | None, "Whether another program kept the measured cores busy."]


class SpeedupColumns(TypedDict, total=False):
    is_baseline: Annotated[bool | None, "Whether this is the baseline itself, which has no speed-up."]
    baseline_status: Annotated[str | None, "How the baseline ran alone. Unless that is `ok`, there is no speed-up."]
    speedup: Annotated[float | None, "The baseline's time over this one's, for the same work."]
    speedup_low: Annotated[float | None, "The lower end of its 99% interval. Null with one pair."]
    speedup_high: Annotated[float | None, "The upper end."]
    improvement_percent: Annotated[float | None, "The share of the baseline's time that is saved."]
    verdict: Annotated[Verdict | None, "`faster`, `slower`, `same` or `inconclusive`."]
    paired: Annotated[bool | None, "False if whole processes had to alternate. `warnings` then says why."]
    pairs: Annotated[int | None, "The pairs of processes."]
    baseline_time_s: Annotated[float | None, "The baseline's median step while it was paired."]
    memory_saved_bytes: Annotated[int | None, "The baseline's peak less this one's."]
    break_even_steps: Annotated[
        int | None, "The steps after which the time saved has paid for exporting, quantizing and compiling."
    ]


class VerificationColumns(TypedDict, total=False):
    verification: Annotated[
        CheckOutcome | None,
        "`passed`, `partial`, `loss_only`, `failed`, `blind`, `noise_only`, `screened`, `unstable` or `skipped`.",
    ]
    guarded_lines: Annotated[
        list[str] | None, "The lines at which Python read a tensor's value, which the program holds for one answer."
    ]
    verified_on: Annotated[str | None, "What the check rests on, such as `noise and random weights`."]
    verified_batch_size: Annotated[int | None, "Smaller than `batch_size` if eager fp32 did not fit."]
    verified_items: Annotated[
        int | None, "For int8 or a limit such as `verify.min_cosine`, the samples that were compared."
    ]
    verified_classes: Annotated[int | None, "The different labels among them."]
    verified_with_made_up_weights: Annotated[
        bool | None, "Whether it was repeated with weights under which more can be seen."
    ]
    verified_share: Annotated[float | None, "The share of the parameters in use whose layers the check can see."]
    unseen_layers: Annotated[list[str] | None, "The layers that it cannot."]
    relative_error: Annotated[
        float | None, "The norm of the difference over that of the reference; in `train`, of gradients."
    ]
    tolerance: Annotated[float | None, "The most that it may be."]
    loss_error: Annotated[float | None, "In `train`, the relative error of the loss."]
    output_error: Annotated[float | None, "In `train`, that of the worst output."]
    update_error: Annotated[float | None, "That of the weights' change, for your own step or another optimizer."]
    update_rounding: Annotated[
        float | None, "The error that bf16 weights add to an update, since they are too coarse to hold it."
    ]
    randomness: Annotated[
        str | None, "How dropout was verified: `exactly`, or `by amount` if the sides drew other numbers."
    ]
    self_error: Annotated[float | None, "That between two eager runs. It is measured when the tolerance is passed."]
    max_abs_diff: Annotated[float | None, "The largest difference of an element."]
    mean_abs_diff: Annotated[float | None, "The mean difference."]
    output_min: Annotated[float | None, "The smallest element of the verified output or gradients."]
    output_max: Annotated[float | None, "The largest."]
    snr_db: Annotated[
        float | None,
        "For audio and lossy settings, the reference's energy over the difference's. Null if they are identical.",
    ]
    label_agreement: Annotated[float | None, "The share of the labels of items, pixels or tokens that agree."]
    label_agreement_with_ties: Annotated[
        float | None, "The same with near ties counted as right. By default int8 goes by it."
    ]
    worst_class_agreement: Annotated[
        float | None, "The least agreement of a class with 20 labels or more, one of them forgiven."
    ]
    worst_class_agreement_with_ties: Annotated[float | None, "The same with near ties counted as right."]
    label_gap: Annotated[
        float | None, "How far below its own label eager fp32 scores a changed one, at most, over the top score."
    ]
    verified_labels: Annotated[int | None, "The labels that were compared."]
    worst_stem_snr_db: Annotated[float | None, "The SNR of the stem that differs most."]
    cosine_similarity: Annotated[
        float | None, "For int8 or such a limit, that of the main output, as a mean over the items."
    ]
    shared_weights: Annotated[
        float | None, "For a variant, the share of its parameters that the check took from the first value."
    ]


class EnvironmentColumns(TypedDict, total=False):
    device: Annotated[str | MaybeNone, "`cpu` or `cuda:N`."]
    device_name: Annotated[str | MaybeNone, "The GPU's or CPU's model."]
    device_uuid: Annotated[str | None, "The GPU's UUID."]
    device_memory_bytes: Annotated[int | None, "The GPU's memory."]
    has_tf32: Annotated[
        bool | None, "Whether the GPU can compute fp32 products in TF32, as NVIDIA's can from Ampere on."
    ]
    hostname: Annotated[str | MaybeNone, "The machine."]
    cpu_name: Annotated[str | None, "Its CPU."]
    cpu_count: Annotated[int | None, "The cores that the job could use."]
    platform: Annotated[str | None, "Its operating system."]
    python_version: Annotated[str | MaybeNone, "The version of Python."]
    torch_version: Annotated[str | MaybeNone, "That of PyTorch."]
    cuda_version: Annotated[str | None, "That of the CUDA which PyTorch was built with."]
    cudnn_version: Annotated[int | None, "That of cuDNN."]
    driver_version: Annotated[str | None, "That of NVIDIA's driver."]
    bench_runner_version: Annotated[str | None, "That of bench-runner."]
    libraries: Annotated[dict[str, str] | None, "Those of the installed model libraries and plug-ins."]
    git_commit: Annotated[str | None, "The commit of the checkout that holds the model's code, or else `workdir`."]
    git_dirty: Annotated[bool | None, "Whether a tracked file there differed from that commit."]


class PlacementColumns(TypedDict, total=False):
    cuda_visible_devices: Annotated[str | None, "The `CUDA_VISIBLE_DEVICES` that the workers had."]
    slurm_job_id: Annotated[str | None, "The SLURM job that the run was part of, as `squeue` names it."]
    slurm_node: Annotated[str | None, "Its first node."]
    slurm_nodes: Annotated[str | None, "All of its nodes."]
    slurm_gpus: Annotated[str | None, "The indices on that node of the GPUs that it was given."]
    slurm_partition: Annotated[str | None, "Its partition."]
    slurm_constraint: Annotated[str | None, "The `launcher.constraint` that it was submitted with."]
    slurm_restarts: Annotated[int | None, "How often it had been requeued."]
    snapshot: Annotated[
        str | None, "The copy of your code that `reproduce --snapshot` runs. Null if there is no such code."
    ]


class PluginColumns(TypedDict, total=False):
    added_columns: Annotated[Any, "The type and meaning of each further column that a plug-in gave this row."]


class Row(
    IdentityColumns,
    SettingColumns,
    ModelColumns,
    TimeColumns,
    RuntimeColumns,
    MemoryColumns,
    LoadingColumns,
    QualityColumns,
    ProfileColumns,
    RankColumns,
    TelemetryColumns,
    SpeedupColumns,
    VerificationColumns,
    EnvironmentColumns,
    PlacementColumns,
    PluginColumns,
    total=False,
):
    """A stored row has every key, with None for what was not measured. Its JSON columns are not yet encoded."""


ROW_SECTIONS = {
    "Identity": IdentityColumns,
    "Settings": SettingColumns,
    "Model": ModelColumns,
    "Time": TimeColumns,
    "Runtimes and int8": RuntimeColumns,
    "Memory": MemoryColumns,
    "Loading": LoadingColumns,
    "Loss and quality": QualityColumns,
    "Profile": ProfileColumns,
    "Ranks": RankColumns,
    "Telemetry": TelemetryColumns,
    "Speed-up": SpeedupColumns,
    "Verification": VerificationColumns,
    "Environment": EnvironmentColumns,
    "Placement": PlacementColumns,
    "Plug-ins": PluginColumns,
}


def value_of(row: Row, column: str) -> Any:
    """The value of a column whose name is known only at run time, such as a plug-in's. None if the row lacks it."""
    return row.get(column)
