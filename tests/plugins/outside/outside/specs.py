import json  # noqa: F401 (an entry point names it, to be no spec)
from pathlib import Path
from typing import Annotated

from bench_runner.plugins.specs import (
    Column,
    Count,
    DataSpec,
    InferenceSpec,
    LauncherSpec,
    ModelSpec,
    ModeSpec,
    Role,
    Text,
)

Path("specs-were-imported").touch()


class HurriedSpec(ModeSpec):
    implementation = "outside.running:Hurried"
    columns = (Column("hurried_by", "float", "How much less it waits."),)
    trains = False

    factor: float = 4.0
    offset: float = 0.0  # which makes it wrong

    def code(self, usage):
        return [f"model.seconds /= {self.factor}"]


class NoCodeSpec(ModeSpec):
    implementation = "outside.broken:Mode"


class ServeSpec(InferenceSpec):
    implementation = "outside.running:Serve"
    columns = (Column("reply_bytes", "int", "The size of the reply."),)

    is_sloppy: bool = False


class WaitingSpec(ModelSpec):
    implementation = "outside.running:build_model"

    width: Count = 4
    config: Text = "small"  # One of our own sources leaves a key of this name out of the signature.
    remark: Annotated[Text | None, Role.UNHASHED | Role.TEXT] = None


class RampSpec(DataSpec):
    implementation = "outside.running:Ramp"

    length: Count = 10


class ForkedSpec(LauncherSpec):
    implementation = "outside.launching:Forked"
