"""A spec: the section of the config that one plug-in takes, and what it declares about itself.

Its fields are its keys, and its class variables are what the rest of bench-runner may ask without importing torch.
"""

from typing import ClassVar

from bench_runner.config.section import Section
from bench_runner.core.columns import COLUMNS, Column


class Spec(Section):
    """The base of every plug-in's spec."""

    implementation: ClassVar[str] = ""  # as `module:name`. It is imported only where it runs.
    needs: ClassVar[tuple[str, ...]] = ()  # optional modules, for `libraries`
    columns: ClassVar[tuple[Column, ...]] = ()  # those that it adds to the standard ones

    @property
    def libraries(self) -> tuple[str, ...]:
        """The optional modules that it needs. They are checked before a sweep, and the fork server imports them."""
        return self.needs

    @classmethod
    def check_declaration(cls) -> None:
        """Raises for a mistake in a plug-in, when it is loaded."""
        cls.model_rebuild()
        for column in cls.columns:
            if column.name in COLUMNS:
                raise ValueError(f"{column.name} is a standard column, which needs no declaring")
