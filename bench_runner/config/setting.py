"""Settings, which are ways to do an experiment's work that should not change its result, and the baseline setting."""

import json
from typing import Annotated, Any, Self

from pydantic import JsonValue

from bench_runner.backends.spec import EagerSpec, ModeSpec
from bench_runner.config.choices import STORED, ChosenMode
from bench_runner.config.labels import optimize_label, precision_label
from bench_runner.config.precision import Precision
from bench_runner.config.roles import DerivedFrom, Role
from bench_runner.config.section import ChunkSize, Count, Section, Text
from bench_runner.core.tree import Tree


class Setting(Section):
    """The keys of a config that say how its work is computed."""

    precision: Precision = Precision()
    optimize: ChosenMode = EagerSpec()
    cudnn_benchmark: bool = False

    @classmethod
    def stored(cls, plain: Tree) -> Self:
        """Returns the setting of a stored config, also once its mode's plug-in is gone."""
        return cls.model_validate({key: plain[key] for key in SETTING}, context=STORED)

    @property
    def is_out_of_the_box(self) -> bool:
        """Whether this is eager fp32, which needs no check. Autotuning only picks among cuDNN's own algorithms."""
        return self.precision == Precision() and self.optimize == EagerSpec()

    @property
    def switches(self) -> dict[str, Any]:
        """The values of all the setting's keys, by their last names."""
        return {**dict(self.precision), **dict(self.optimize), "cudnn_benchmark": self.cudnn_benchmark}

    def label(self, with_keys: bool = True) -> str:
        """Returns the setting as it would be typed, or for a table without `precision=` and `optimize=`."""
        plain = self.model_dump(mode="json")
        if with_keys:
            words = [f"precision={precision_label(plain)}", f"optimize={optimize_label(plain)}"]
        else:
            words = [precision_label(plain), optimize_label(plain)]
        for name, value in plain["optimize"].items():
            if name not in ModeSpec.model_fields and value is not None:  # a key that only this mode has
                words.append(f"optimize.{name}={json.dumps(value)}")
        if self.cudnn_benchmark:
            words.append("cudnn_benchmark=true")
        return " ".join(words)


SETTING = tuple(Setting.model_fields)  # the keys that the experiments of a group differ in
REFERENCE = Setting(precision=Precision(tf32=False))  # what outputs are checked against


class BaselineSections(Section):
    """What the names of the baseline's precision and mode stood for when it was planned."""

    precision: Precision
    optimize: ChosenMode


class Baseline(Section):
    """The `baseline` section: what speed-ups are measured against."""

    enabled: Annotated[bool, Role.EFFORT] = True
    """False measures no speed-ups."""
    precision: Text = "fp32"
    """The precision that speed-ups are measured against."""
    optimize: Text = "default"
    """Its optimize mode."""
    cudnn_benchmark: bool = False
    """Whether it has cuDNN's autotuning on."""
    batch_size: Count | None = None
    """Its batch size, if not the experiment's. The speed-up is then in throughput."""
    chunk_size: ChunkSize | None = None
    """Likewise its chunk size."""
    resolved: Annotated[BaselineSections | None, DerivedFrom("", "precision", "optimize")] = None
    # The first value of each key of `variants`, and the top-level keys that come out otherwise with those.
    first_values: Annotated[dict[str, JsonValue] | None, Role.FREE_FORM | Role.FILLED_IN] = None
    sections: Annotated[dict[str, JsonValue] | None, Role.FREE_FORM | Role.FILLED_IN] = None

    @classmethod
    def stored(cls, plain: Tree) -> Self:
        """Returns the baseline of a stored config, also once its mode's plug-in is gone."""
        return cls.model_validate(plain["baseline"], context=STORED)

    @property
    def setting(self) -> Setting:
        assert self.resolved is not None
        return Setting(
            precision=self.resolved.precision, optimize=self.resolved.optimize, cudnn_benchmark=self.cudnn_benchmark
        )
