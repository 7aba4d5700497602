"""One experiment, resolved: all that a job needs to run it."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from bench_runner.config.labels import benchmark_names
from bench_runner.core.tree import Tree

if TYPE_CHECKING:
    from bench_runner.config.config import Config


@dataclass(frozen=True)
class Experiment:
    """A resolved config and its signature."""

    signature: str
    plain: Tree  # its config as it is stored and hashed

    @cached_property
    def config(self) -> "Config":
        """The typed config. Raises UsageError if a plug-in that it names is missing or broken."""
        from bench_runner.config.validation import validate  # A command that only reads a store need not wait for it.

        return validate(self.plain)

    @property
    def benchmarks(self) -> list[str]:
        return benchmark_names(self.plain)

    def with_unhashed(self, **sections: Any) -> "Experiment":
        """Returns the same experiment with other values for top-level keys that its signature leaves out."""
        return Experiment(self.signature, self.plain | sections)


@dataclass(frozen=True)
class Plan:
    """The experiments that one command asks for, in order."""

    experiments: list[Experiment]
    warnings: tuple[str, ...] = ()
    origins: tuple[int, ...] = ()  # for each experiment, the index of the stored config that it came from

    @property
    def config(self) -> "Config":
        """The first experiment's config, for the sweep-wide keys, on which all experiments agree."""
        return self.experiments[0].config
