"""The keys of `launcher=slurm`, which have submitit's names."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from bench_runner.config.roles import Role
from bench_runner.config.section import Count, Positive, Text
from bench_runner.devices.spec import CPU, CUDA, DeviceKind
from bench_runner.run.spec import LauncherSpec, NotNegativeWhole

# The sbatch options that following and requeueing depend on, and what to use instead.
_RESERVED = {
    "array": "launcher.jobs and launcher.array_parallelism",
    "time": "launcher.timeout_min",
    "signal": "launcher.signal_delay_s",
    "requeue": "launcher.max_num_timeout",
    "no-requeue": "launcher.max_num_timeout=0",
    "wait": "launcher.wait",
    "test-only": "dry_run=true",
    "clusters": "a login node of that cluster",
    **dict.fromkeys(("output", "error", "open-mode"), "`bench-runner logs SWEEP`"),
    **dict.fromkeys(("nodes", "ntasks", "ntasks-per-node"), "world_size and launcher.nodes"),
    **dict.fromkeys(("wrap", "parsable", "quiet"), "the default"),
}


def _one_line(text: str) -> str:
    if not text.isprintable():
        raise ValueError("an sbatch option must be one line of printable text")
    return text


def _as_list(value: Any) -> Any:
    if value is None:
        return []
    return [value] if isinstance(value, str) else value


Option = Annotated[Text, AfterValidator(_one_line)]
Lines = Annotated[list[str], BeforeValidator(_as_list)]


class SlurmSpec(LauncherSpec):
    implementation = "bench_runner.run.slurm.launcher:SlurmLauncher"
    kind: str = "slurm"
    wait: bool = True
    """False submits and returns at once."""
    partition: Annotated[Option | None, Role.TEXT] = None
    """The partition. A sweep over it measures each experiment on each."""
    constraint: Annotated[Option | None, Role.TEXT] = None
    """The nodes' features, such as `a100`. It can be swept likewise."""
    account: Annotated[Option | None, Role.TEXT] = None
    """The account to charge."""
    qos: Annotated[Option | None, Role.TEXT] = None
    """The quality of service."""
    gpus_per_node: NotNegativeWhole | Option | None = None
    """A number, or `a100:1`. Default: one for each rank, unless `device=cpu` or another key asks for GPUs."""
    gpus_per_task: NotNegativeWhole | None = None
    """As in sbatch."""
    gres: Annotated[Option | None, Role.WHOLE_TEXT] = None
    """Generic resources, such as `gpu:a100:1`."""
    nodes: Count | None = None
    """The nodes to spread `world_size` ranks over. Default: one, or as many as `gpus_per_node` makes necessary."""
    cpus_per_task: Count | None = None
    """A job's cores on each node. Default: one for each thread and loader worker, and at least 2."""
    cpus_per_gpu: Count | None = None
    """As in sbatch."""
    mem_gb: Positive | None = None
    """A job's host memory. Default: the cluster's."""
    mem_per_cpu: Count | Option | None = None
    """As in sbatch, such as `4G`."""
    mem_per_gpu: Count | Option | None = None
    """Likewise."""
    timeout_min: Count | None = None
    """A job's time limit in minutes. Default: 60, or the partition's limit if that is less."""
    signal_delay_s: Count = 10
    """How long before that limit a job stops and requeues itself. At most a quarter of the limit is used."""
    max_num_timeout: NotNegativeWhole = 3
    """How often a job may be requeued, after its time limit, a preemption or a dead node."""
    jobs: Count | None = None
    """The jobs to pack each partition's or constraint's experiments into.

    Default: [by time](../guides/slurm.md#packing).
    """
    array_parallelism: Count = 256
    """The most of those that run at once."""
    setup: Lines = []
    """Shell lines to run first, such as `'["module load cuda"]'`."""
    python: Annotated[Text | None, Role.TEXT] = None
    """The shell command that starts Python on a node, for a container. Default: this Python."""
    name: Annotated[Option | None, Role.TEXT] = None
    """The jobs' name. Default: the sweep's `name`, or `bench-runner`."""
    comment: Annotated[Option | None, Role.TEXT] = None
    """As in sbatch."""
    nodelist: Annotated[Option | None, Role.WHOLE_TEXT] = None
    """The nodes to use."""
    exclude: Annotated[Option | None, Role.WHOLE_TEXT] = None
    """The nodes to avoid."""
    exclusive: bool = False
    """Takes whole nodes, so that no other job disturbs the timings."""
    srun_args: Lines = []
    """Further arguments of `srun`."""
    additional_parameters: Annotated[dict[str, bool | int | float | Option], Role.FREE_FORM] = {}
    """Any other sbatch option, such as `+launcher.additional_parameters.mail-type=END`."""
    # Hydra's launcher has these too. They are taken, and change nothing.
    tasks_per_node: Literal[1] = 1
    stderr_to_stdout: bool = True
    submitit_folder: Text | None = None

    @model_validator(mode="after")
    def _options_are_free(self) -> Self:
        for name in self.extra_options:
            key = f"launcher.additional_parameters.{name}"
            if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
                raise ValueError(f"{key} is not valid: give an sbatch option's long name, without its dashes")
            if name in _RESERVED:
                raise ValueError(f"{key} is set by bench-runner. Use {_RESERVED[name]}")
        return self

    @property
    def extra_options(self) -> dict[str, Any]:
        """`additional_parameters` as sbatch spells them, less those that are switched off."""
        options = self.additional_parameters.items()
        return {name.replace("_", "-"): value for name, value in options if value is not False}

    @property
    def asks_for_gpus(self) -> bool | None:
        return self.gpus > 0 if self._gpu_counts() else None

    @property
    def has_own_python(self) -> bool:
        return self.python is not None

    @property
    def waits(self) -> bool:
        return self.wait

    def granted(self, device: str) -> DeviceKind:
        for_auto = CPU if self.asks_for_gpus is False else CUDA
        return super().granted(device) or for_auto

    @property
    def gpus(self) -> int:
        """The GPUs that a job asks for on each node."""
        return max(self._gpu_counts(), default=0)

    def _gpu_counts(self) -> list[int]:
        """The number of GPUs in each key that speaks of them."""
        counts: list[object] = [self.gpus_per_node, self.gpus_per_task]
        counts += [value for name, value in self.extra_options.items() if re.fullmatch(r"gpus(-per-.*)?", name)]
        for gres in (self.gres, self.extra_options.get("gres")):
            counts += [part for part in str(gres).split(",") if re.match(r"(gres[:/])?(gpu|shard|mps)\b", part)]
        ends = [str(count).rpartition(":")[2] for count in counts if count is not None]
        return [int(end) if end.isdecimal() else 1 for end in ends]
