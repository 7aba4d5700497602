"""The `launcher` section: where a sweep's jobs run. SLURM's keys have submitit's names."""

from typing import Annotated, ClassVar

from pydantic import Field

from bench_runner.config.section import Whole
from bench_runner.config.spec import Spec
from bench_runner.devices.spec import DeviceKind, kind_of

NotNegativeWhole = Annotated[Whole, Field(ge=0)]


class LauncherSpec(Spec):
    kind: str

    runs_here: ClassVar[bool] = False  # on this machine, with this Python and its libraries

    @property
    def asks_for_gpus(self) -> bool | None:
        """Whether the launcher's keys ask for GPUs. None if no key speaks of them."""
        return None

    @property
    def has_own_python(self) -> bool:
        return False

    @property
    def waits(self) -> bool:
        """Whether the command stays until the jobs have ended."""
        return True

    def granted(self, device: str) -> DeviceKind | None:
        """What `device` comes to in a job. None if only the job's own machine can tell."""
        return None if device == "auto" else kind_of(device)


class LocalSpec(LauncherSpec):
    implementation = "bench_runner.run.local:LocalLauncher"
    runs_here = True
