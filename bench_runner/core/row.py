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
    signature: Annotated[str, "The experiment's signature."]
    run_id: Annotated[str | MaybeNone, "The run, as `sweep.position.attempt`. Null in a `cancelled` row."]
    sweep_id: Annotated[str | MaybeNone, "The sweep's id."]
    sweep_name: Annotated[str | None, "The sweep's `name`."]
    position: Annotated[int | MaybeNone, "The experiment's place in the sweep's plan, from 0."]
    started_at: Annotated[IsoTime | MaybeNone, "When the benchmark started, in UTC."]
    benchmark: Annotated[str, "The benchmark that this row measured."]
    status: Annotated[str, "How the benchmark [ended](statuses.md)."]
    error: Annotated[str | None, "What went wrong, unless the status is `ok`."]
    cause: Annotated[str | None, "The [kind of failure](statuses.md), where a program can act on it."]
    warnings: Annotated[str | None, "Warnings about the figures, one a line."]
    imported_from: Annotated[str | None, "The file that `import` took this row from."]
    config: Annotated[Tree, "The resolved config, enough to replay the experiment."]


class SettingColumns(TypedDict, total=False):
    model: Annotated[str, "The model's name."]
    batch_size: Annotated[int, "This benchmark's batch size."]
    chunk_size: Annotated[str | None, "This benchmark's chunk size as written, or the model's own."]
    chunk_samples: Annotated[int | None, "For audio, the chunk's length in samples."]
    input_shape: Annotated[Any, "The input's shape on one rank, or a list of shapes."]
    output_shape: Annotated[Any, "The output's shape in `inference`; the stems' in `track`."]
    output_has_infinity: Annotated[bool | None, "Whether `inference` returned infinities, as masked logits do."]
    precision: Annotated[str, "The precision's name."]
    optimize: Annotated[str, "The mode's name."]
    variant: Annotated[dict[str, Any] | None, "The variants and step settings that differ from the baseline's."]
    cudnn_benchmark: Annotated[bool, "Whether cuDNN's autotuning was on."]
    threads: Annotated[int | MaybeNone, "The CPU threads that PyTorch used."]
    seed: Annotated[int, "The seed of weights and inputs."]
    data: Annotated[str, "The kind of data."]
    world_size: Annotated[int | MaybeNone, "The ranks that ran this benchmark."]


class ModelColumns(TypedDict, total=False):
    parameters: Annotated[int | None, "The number of parameters."]
    convolution_share: Annotated[float | None, "The share of the parameters that convolutions hold."]
    trainable_parameters: Annotated[int | None, "The parameters that require a gradient."]
    parameters_without_gradient: Annotated[int | None, "The trainable parameters that got no gradient."]
    model_bytes: Annotated[int | None, "The size of parameters and buffers in this precision."]
    dtype: Annotated[str | None, "The parameters' type."]
    weights: Annotated[
        WeightsOrigin | MaybeNone,
        "The weights' origin: `random`, `checkpoint`, `pretrained`, `partial` or `factory` (your code).",
    ]
    seeded_weights: Annotated[float | None, "The share of a factory's weights that change with the seed."]
    weight_set: Annotated[str | None, "The checkpoint's set of weights that loaded, if none was chosen."]
    other_weight_sets: Annotated[Any, "The checkpoint's other sets of weights."]
    checkpoint_mismatch: Annotated[Any, "With `model.strict=false`, the keys that did not match."]
    example_hash: Annotated[str | None, "A hash of the values that `model.example` gave."]
    source_hash: Annotated[str | None, "A hash of `source_files`."]
    source_files: Annotated[dict[str, str] | None, "A hash of each of the model's Python modules."]


class TimeColumns(TypedDict, total=False):
    time_s: Annotated[float | MaybeNone, "A step's median time; the mean if the benchmark reads data."]
    time_low_s: Annotated[float | None, "The low end of `time_s`'s 95% interval. Null with one process."]
    time_high_s: Annotated[float | None, "The high end of `time_s`'s 95% interval."]
    time_mean_s: Annotated[float | None, "The mean step time."]
    time_std_s: Annotated[float | None, "The standard deviation of step times."]
    time_min_s: Annotated[float | None, "The shortest step."]
    time_max_s: Annotated[float | None, "The longest step."]
    time_p90_s: Annotated[float | None, "The 90th percentile of step times."]
    time_p99_s: Annotated[float | MaybeNone, "The 99th percentile of step times; nearly the longest under 100 samples."]
    samples: Annotated[int | MaybeNone, "The timed steps, over all processes."]
    processes: Annotated[int | MaybeNone, "The processes that were timed."]
    warmup_steps: Annotated[int | None, "The untimed steps of the first process."]
    throughput: Annotated[float | MaybeNone, "Items a second on all ranks. A track is one item."]
    queued_time_s: Annotated[float | None, "On a GPU, a step's time in a loop that never waits."]
    queued_throughput: Annotated[float | None, "Items a second at `queued_time_s`."]
    keeps_growing: Annotated[bool | None, "Whether each step is slower, or holds more memory, than the last."]
    realtime_factor: Annotated[float | None, "Seconds of audio processed in a second."]
    decoding: Annotated[str | None, "In free decoding, the options that decide the work, such as the beams."]
    new_tokens: Annotated[int | None, "The tokens generated for each item; in free decoding, the most."]
    first_token_s: Annotated[float | None, "The time to the first token, with encoder and prompt."]
    next_token_s: Annotated[float | None, "The mean time of each further token."]
    tokens_per_s: Annotated[float | None, "The whole batch's new tokens over `time_s`."]
    track_s: Annotated[float | None, "The length of the track."]
    time_limit_s: Annotated[float | None, "The track's time limit."]
    time_limit_met: Annotated[bool | None, "Whether `time_s` is within `time_limit_s`."]
    time_margin_s: Annotated[float | None, "`time_limit_s` less `time_s`."]
    forward_s: Annotated[float | None, "The forward pass's time; in the built-in step, with the loss."]
    backward_s: Annotated[float | None, "The backward pass's time."]
    optimizer_s: Annotated[float | None, "The update's time. Null with no optimizer."]
    other_s: Annotated[float | None, "The rest of your own step, such as loss and logging."]
    own_step: Annotated[str | None, "Your own training step, if one ran."]
    optimizers: Annotated[Any, "The class of each optimizer that your step used."]
    batch_norm_layers: Annotated[int | None, "The layers that take batch statistics in training."]
    checkpointed_blocks: Annotated[Any, "The checkpointed blocks of each class."]
    skipped_steps: Annotated[int | None, "Timed fp16 steps whose update an overflow skipped."]
    loss_scale: Annotated[float | None, "The fp16 loss scale after the last step."]
    compile_s: Annotated[float | None, "The time of tracing, compiling or a runtime's build, with a cold cache."]
    compiled_graphs: Annotated[int | None, "The graphs that `torch.compile` compiled."]
    compiled_blocks: Annotated[Any, "The blocks of each class that `compile_regional` compiled."]
    graph_breaks: Annotated[int | None, "The graph breaks of `torch.compile`."]
    recompiles: Annotated[int | None, "Graphs compiled during the timed steps."]
    recompile_limit_hit: Annotated[bool | None, "Whether part of the model ran eagerly after too many recompiles."]
    cuda_graph_skips: Annotated[int | None, "The compiled graphs that ran without their CUDA graph."]
    artifact: Annotated[str | None, "The program file that `save_artifact=true` kept."]
    elapsed_s: Annotated[float | MaybeNone, "The whole benchmark's duration."]


class SizeFigures(TypedDict):
    """The calls of a replay that lie within one range of sizes."""

    from_size: int
    to_size: int  # included
    shape: list[int]  # of a typical call's largest tensor
    calls: int
    time_s: float  # of all of them, in one pass
    baseline_time_s: float | None  # interleaved with `time_s`, in a row with a speed-up
    speedup: float | None


class ReplayColumns(TypedDict, total=False):
    calls: Annotated[int | None, "The calls in one pass. `time_s` is their total."]
    call_median_s: Annotated[float | None, "The median time of a call."]
    call_p99_s: Annotated[float | None, "The 99th percentile of a call's time."]
    by_size: Annotated[list[SizeFigures] | None, "The calls, time and speed-up in each range of sizes."]
    preparation_s: Annotated[
        float | None, "The tokenizer's or processor's time for one pass, which is not in `time_s`."
    ]
    padding_share: Annotated[float | None, "The share of the calls' positions that their mask marks as padding."]
    proven_shapes: Annotated[list[str] | None, "The range of shapes that each program was proven for."]
    fast_call_share: Annotated[float | None, "The share of the calls that a program took. The rest ran eagerly."]
    fallback_reasons: Annotated[list[str] | None, "Why calls of `generate` went to the model's own code."]


class RuntimeColumns(TypedDict, total=False):
    runtime_version: Annotated[str | None, "The runtime's version; in `aot`, PyTorch's."]
    provider: Annotated[str | None, "The runtime's back end, such as `CPUExecutionProvider`."]
    compute_type: Annotated[str | None, "The types that layers really compute in, commonest first."]
    layers_by_type: Annotated[dict[str, int] | None, "The convolutions and matrix products in each type."]
    runtime_share: Annotated[float | None, "The share of step time inside the runtime."]
    torch_operators: Annotated[Any, "The operators left in PyTorch, each with its line of code."]
    fast_parts: Annotated[list[str] | None, "The modules that run in the mode, if the whole model cannot."]
    export_s: Annotated[float | None, "The graph export's time, in whichever experiment did it."]
    export_reused: Annotated[bool | None, "Whether an earlier experiment did the graph export."]
    quantize_s: Annotated[float | None, "The time of calibrating, quantizing and finding `float_layers`."]
    calibrated_on: Annotated[str | None, "int8's samples: `data`, `verify.input`, `suite.track.file` or `noise`."]
    float_layers: Annotated[list[str] | None, "The layers kept in float, most sensitive first."]
    has_row_scales: Annotated[bool | None, "Whether dynamic int8 gives each row of an activation its own scale."]


class MemoryColumns(TypedDict, total=False):
    peak_memory_bytes: Annotated[int | None, "A step's peak, with weights, optimizer state and inputs."]
    memory_method: Annotated[str | None, "How the peak was measured: `allocator`, `resident` or `driver`."]
    step_memory_bytes: Annotated[int | None, "The part of the peak that the step added. Null in a runtime."]
    memory_parts: Annotated[dict[str, int] | None, "The peak's [parts](../methods/memory.md#the-parts-of-a-peak)."]
    activations_by_module: Annotated[dict[str, int] | None, "The peak's activations, by the module that made them."]
    peak_at: Annotated[str | None, "The operator and module that reach the peak."]
    memory_growth_bytes: Annotated[int | None, "The tensor memory that each step adds for good."]
    reserved_memory_bytes: Annotated[int | None, "On CUDA, the peak with the allocator's cache."]
    context_memory_bytes: Annotated[int | None, "The process's GPU memory outside the allocator."]
    track_memory_bytes: Annotated[int | None, "The track and its stems, which the peak excludes. Null when streamed."]
    resident_memory_bytes: Annotated[int | None, "The first process's peak resident set."]
    loader_memory_bytes: Annotated[int | None, "The private memory of the loader's workers."]
    host_memory_bytes: Annotated[int | None, "Resident plus loader memory, for all ranks."]
    process_memory_bytes: Annotated[int | None, "One rank's host memory, without exporting, quantizing and compiling."]
    unseen_memory_bytes: Annotated[int | None, "The part of the peak outside torch's allocator, such as `aot` weights."]
    predicted_largest_batch: Annotated[int | None, "In an `oom` row, the largest batch predicted to fit."]
    predicted_largest_chunk: Annotated[str | None, "The largest chunk predicted to fit, if no batch does."]


class LoadingColumns(TypedDict, total=False):
    data_items: Annotated[int | None, "The data set's items; in `validate`, its tracks."]
    items: Annotated[int | None, "The items that the timed steps took."]
    workers: Annotated[int | None, "The loader's workers."]
    data_wait_s: Annotated[float | None, "The device's wait for the loader, in a step."]
    transfer_s: Annotated[float | None, "The time to copy a batch to the device."]
    augment_s: Annotated[float | None, "The time to normalise, augment and mix a batch on the device."]
    read_s: Annotated[float | None, "A worker's time to read and decode a batch."]
    transform_s: Annotated[float | None, "A worker's time to transform a batch, if separable from reading."]
    collate_s: Annotated[float | None, "A worker's time to collate a batch."]
    by_worker: Annotated[Any, "Each worker's times, batches and items."]
    prefetch_load_s: Annotated[float | None, "The prefetcher's wait for a batch."]
    prefetch_copy_s: Annotated[float | None, "The prefetcher's copy to the device."]
    loader_startup_s: Annotated[float | None, "The time from starting the loader to its first batch."]
    loader_s: Annotated[float | None, "The loader's time for a batch, with no model."]
    compute_s: Annotated[float | None, "A step's time with no loader."]
    compute_throughput: Annotated[float | None, "Items a second at `compute_s`."]
    loader_overhead: Annotated[float | None, "`max(0, loader_s - compute_s) / compute_s`."]
    bottleneck: Annotated[str | None, "What limits the loop: `data`, `transfer`, `augmentation` or `compute`."]
    epoch_s: Annotated[float | None, "The time of an epoch."]
    epoch_kind: Annotated[str | None, "`measured`, or `projected` as `epoch_start_s + epoch_steps * time_s`."]
    epoch_steps: Annotated[int | None, "The steps in an epoch."]
    epoch_start_s: Annotated[float | None, "The wait for a later epoch's first batch."]
    by_epoch: Annotated[Any, "Each trained epoch's steps, items, time and mean loss, and whether it was whole."]


class QualityColumns(TypedDict, total=False):
    first_loss: Annotated[float | None, "In `pipeline`, the loss of the first step."]
    loss: Annotated[float | None, "The mean loss of the last ten steps, the last epoch, or `validate`'s data."]
    gradient_norm: Annotated[float | None, "The last step's unclipped gradient norm, in separation or with clipping."]
    quantized_size_bytes: Annotated[int | None, "DiffQ's estimate of the model's final size."]
    sdr_db: Annotated[float | None, "The mean SDR over sources and tracks."]
    sdr_by_source: Annotated[Any, "Each source's mean SDR."]
    sdr_by_track: Annotated[Any, "The SDR of each source of each track."]
    cut_tracks: Annotated[int | None, "The tracks longer than `suite.validate.max_length`."]
    top1_accuracy: Annotated[float | None, "The share of images whose class is right."]
    miou: Annotated[float | None, "The mean IoU of the classes that occur or are predicted."]
    iou_by_class: Annotated[Any, "Each class's IoU."]
    validation_s: Annotated[float | None, "The whole pass's timed steps, on the slowest rank."]


class ProfileColumns(TypedDict, total=False):
    trace: Annotated[str | None, "The profile's file, for Perfetto."]
    top_operators: Annotated[Any, "The top operators by time and by memory."]
    top_modules: Annotated[Any, "The top modules' forward passes, less their children. Eager only."]
    flops: Annotated[
        float | None, "A step's operations in products, convolutions, attention, RNNs and FFTs. A multiply-add is 2."
    ]
    flops_per_s: Annotated[float | None, "`flops` over the step's time."]
    flops_partial: Annotated[bool | None, "Whether `flops` misses operators that have no formula."]
    uncounted_operators: Annotated[Any, "The operators that `flops` misses."]


class RankColumns(TypedDict, total=False):
    rank_memory_bytes: Annotated[Any, "Each rank's peak. `peak_memory_bytes` is the largest."]
    one_rank_time_s: Annotated[float | None, "The step time of one rank alone, at its share of the batch."]
    scaling_efficiency: Annotated[float | None, "Throughput over `world_size` times one rank's. Not paired."]
    communication_share: Annotated[
        float | None, "The share of a step that goes away without the exchange of gradients. Interleaved."
    ]
    ranks_share_cores: Annotated[bool | None, "Whether a machine's ranks had more threads than it has cores."]
    epoch_gpu_hours: Annotated[float | None, "On GPUs, `epoch_s` in hours times `world_size`."]
    epoch_core_hours: Annotated[
        float | None, "On a CPU, `epoch_s` in hours times the cores that the ranks' threads and workers could occupy."
    ]


class TelemetryColumns(TypedDict, total=False):
    gpu_temperature_c: Annotated[float | None, "The GPU's mean temperature."]
    gpu_utilization_percent: Annotated[float | None, "The share of the time that a kernel ran."]
    gpu_memory_utilization_percent: Annotated[
        float | None, "The share of the time that GPU memory was read or written."
    ]
    gpu_memory_total_bytes: Annotated[float | None, "The GPU's total memory."]
    gpu_memory_used_bytes: Annotated[float | None, "The mean GPU memory held by all processes."]
    gpu_memory_free_bytes: Annotated[float | None, "The mean free GPU memory."]
    gpu_clock_mhz: Annotated[float | None, "The GPU's mean core clock."]
    gpu_memory_clock_mhz: Annotated[float | None, "The GPU's mean memory clock."]
    gpu_power_w: Annotated[float | None, "The whole GPU's mean power."]
    cpu_load_percent: Annotated[float | None, "The busy share of the machine's CPU time."]
    io_wait_percent: Annotated[float | None, "The share of CPU time spent waiting for a disk."]
    telemetry: Annotated[Any, "Each reading's `mean`, `std`, `min`, `max` and `count`."]
    energy_per_item_j: Annotated[float | None, "The GPU's energy for each item."]
    throttled: Annotated[bool | None, "Whether heat, a power brake or a hardware slowdown lowered the clocks."]
    power_capped: Annotated[bool | None, "Whether the power limit lowered the clocks, as usual under full load."]
    gpu_shared: Annotated[bool | None, "Whether another process computed on the GPU."]
    cpu_shared: Annotated[bool | None, "Whether another program kept the measured cores busy."]


class SpeedupColumns(TypedDict, total=False):
    is_baseline: Annotated[bool | None, "Whether this row is the baseline."]
    baseline_status: Annotated[str | None, "The baseline's status alone. A speed-up needs `ok`."]
    speedup: Annotated[float | None, "The baseline's time over this row's, for the same work."]
    speedup_low: Annotated[float | None, "The low end of `speedup`'s 99% interval. Null with one pair."]
    speedup_high: Annotated[float | None, "The high end of `speedup`'s 99% interval."]
    improvement_percent: Annotated[float | None, "The share of the baseline's time that is saved."]
    verdict: Annotated[Verdict | None, "`faster`, `slower`, `same` or `inconclusive`."]
    paired: Annotated[bool | None, "Whether the two sides were interleaved."]
    pairs: Annotated[int | None, "The pairs of processes."]
    baseline_time_s: Annotated[float | None, "The baseline's median step while paired."]
    memory_saved_bytes: Annotated[int | None, "The baseline's peak less this row's."]
    break_even_steps: Annotated[int | None, "The steps that repay exporting, quantizing and compiling."]


class CurvePoint(TypedDict):
    """The losses of one step, or their means over the steps since the last point. A NaN is None."""

    step: int
    loss: float | None
    baseline: float | None
    low: float | None  # the least of the baseline and its replicas
    high: float | None


class VerificationColumns(TypedDict, total=False):
    verification: Annotated[CheckOutcome | None, "The [check's outcome](../guides/speedups.md#the-check)."]
    guarded_lines: Annotated[list[str] | None, "The lines that read a tensor's value, and so are guarded."]
    verified_on: Annotated[str | None, "What the check used, such as `noise and random weights`."]
    verified_batch_size: Annotated[int | None, "The check's batch; smaller if eager fp32 did not fit."]
    verified_items: Annotated[int | None, "The samples compared, for int8 or a task limit."]
    verified_classes: Annotated[int | None, "The distinct labels among the compared samples."]
    verified_with_made_up_weights: Annotated[bool | None, "Whether the check was repeated on synthetic weights."]
    verified_share: Annotated[float | None, "The share of used parameters in layers that the check can see."]
    unseen_layers: Annotated[list[str] | None, "The layers in which a fault would not show."]
    relative_error: Annotated[float | None, "The difference's norm over the reference's; in `train`, of gradients."]
    worst_call_error: Annotated[float | None, "The largest relative error of an output in one call."]
    tolerance: Annotated[float | None, "The limit on `relative_error`."]
    loss_error: Annotated[float | None, "In `train`, the relative error of the loss."]
    output_error: Annotated[float | None, "In `train`, the worst output's relative error."]
    update_error: Annotated[float | None, "The update's relative error, for your own step or another optimizer."]
    update_rounding: Annotated[float | None, "The error that bf16 weights add to an update."]
    randomness: Annotated[str | None, "How dropout was verified: `exactly` or `by amount`."]
    verified_steps: Annotated[int | None, "The training steps over which the loss curve was compared."]
    curve_deviation: Annotated[float | None, "The loss curve's relative error against the baseline's. 0 is exact."]
    curve_spread: Annotated[float | None, "The largest such error of the baseline against its own replicas."]
    curve_data: Annotated[str | None, "The curves' batches: `data`, `verify.input`, `model.example` or `noise`."]
    loss_curves: Annotated[list[CurvePoint] | None, "The loss, the baseline's and its band, at up to 300 steps."]
    self_error: Annotated[float | None, "The relative error between two eager runs, measured beyond the tolerance."]
    max_abs_diff: Annotated[float | None, "The largest difference of an element."]
    mean_abs_diff: Annotated[float | None, "The mean difference of an element."]
    output_min: Annotated[float | None, "The smallest element of the verified output or gradients."]
    output_max: Annotated[float | None, "The largest element of the verified output or gradients."]
    snr_db: Annotated[float | None, "The SNR against the reference, for audio and lossy settings. Null if identical."]
    label_agreement: Annotated[float | None, "The share of item, pixel or token labels that agree."]
    label_agreement_with_ties: Annotated[
        float | None, "`label_agreement` with near ties forgiven; int8's default measure."
    ]
    worst_class_agreement: Annotated[
        float | None, "The lowest agreement of a class with 20 labels or more, forgiving one."
    ]
    worst_class_agreement_with_ties: Annotated[float | None, "`worst_class_agreement` with near ties forgiven."]
    label_gap: Annotated[
        float | None, "The largest fp32 score gap of a changed label or neighbour, over the top score."
    ]
    verified_labels: Annotated[int | None, "The labels, neighbours or boxes that were compared."]
    worst_stem_snr_db: Annotated[float | None, "The SNR of the stem that differs most."]
    cosine_similarity: Annotated[float | None, "The main output's mean cosine similarity, for int8 or a task limit."]
    neighbour_agreement: Annotated[float | None, "For embeddings, the share of nearest neighbours that agree."]
    box_agreement: Annotated[float | None, "For detection, the share of boxes that agree in label and place."]
    text_agreement: Annotated[float | None, "In free decoding, the share of texts that are the original's."]
    word_error: Annotated[float | None, "The word error against the original's texts, with case and punctuation."]
    verified_texts: Annotated[int | None, "The texts that were compared."]
    verified_words: Annotated[int | None, "The words in the original's texts."]
    true_word_error: Annotated[float | None, "The word error against transcripts or references."]
    true_word_error_change: Annotated[float | None, "`true_word_error` less the original's. Above 0 is worse."]
    first_differing_layer: Annotated[str | None, "In a `mismatch`, the first layer whose output differs."]
    shared_weights: Annotated[float | None, "The share of a variant's parameters taken from the first value."]


class EnvironmentColumns(TypedDict, total=False):
    device: Annotated[str | MaybeNone, "`cpu` or `cuda:N`."]
    device_name: Annotated[str | MaybeNone, "The GPU's or CPU's model."]
    device_uuid: Annotated[str | None, "The GPU's UUID."]
    device_memory_bytes: Annotated[int | None, "The GPU's memory."]
    has_tf32: Annotated[bool | None, "Whether the GPU can compute in TF32."]
    hostname: Annotated[str | MaybeNone, "The machine's name."]
    cpu_name: Annotated[str | None, "The CPU's model."]
    cpu_count: Annotated[int | None, "The cores that the job could use."]
    platform: Annotated[str | None, "The operating system."]
    python_version: Annotated[str | MaybeNone, "Python's version."]
    torch_version: Annotated[str | MaybeNone, "PyTorch's version."]
    cuda_version: Annotated[str | None, "The CUDA version that PyTorch was built with."]
    cudnn_version: Annotated[int | None, "cuDNN's version."]
    driver_version: Annotated[str | None, "The NVIDIA driver's version."]
    bench_runner_version: Annotated[str | None, "bench-runner's version."]
    libraries: Annotated[dict[str, str] | None, "The versions of model libraries and plug-ins."]
    git_commit: Annotated[str | None, "The commit of the model's checkout, or else of `workdir`."]
    git_dirty: Annotated[bool | None, "Whether a tracked file differed from `git_commit`."]


class PlacementColumns(TypedDict, total=False):
    cuda_visible_devices: Annotated[str | None, "The workers' `CUDA_VISIBLE_DEVICES`."]
    slurm_job_id: Annotated[str | None, "The SLURM job, as `squeue` names it."]
    slurm_node: Annotated[str | None, "The job's first node."]
    slurm_nodes: Annotated[str | None, "All the job's nodes."]
    slurm_gpus: Annotated[str | None, "The indices of the job's GPUs on its first node."]
    slurm_partition: Annotated[str | None, "The job's partition."]
    slurm_constraint: Annotated[str | None, "The job's `launcher.constraint`."]
    slurm_restarts: Annotated[int | None, "How often the job had been requeued."]
    snapshot: Annotated[str | None, "The copy of your code that `reproduce --snapshot` runs."]


class PluginColumns(TypedDict, total=False):
    added_columns: Annotated[Any, "The type and meaning of each plug-in column in this row."]


class Row(
    IdentityColumns,
    SettingColumns,
    ModelColumns,
    TimeColumns,
    ReplayColumns,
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
    "Replay": ReplayColumns,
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
