"""Tells a point's choices of config groups, such as `model=resnet18`, from its changes to single keys."""

import json

from bench_runner.config.compose.composer import Composer
from bench_runner.config.compose.grid import Point
from bench_runner.config.compose.overrides import Change


class GroupChoices:
    """Writes choices of groups as the overrides that `Composer.compose` takes. Each is checked and written once."""

    def __init__(self, composer: Composer) -> None:
        self._composer = composer
        self._overrides: dict[tuple[str, str, str], str] = {}

    def split(self, point: Point) -> tuple[tuple[str, ...], list[Change]]:
        """Returns a point's group choices, as Hydra overrides, and its other changes.

        Raises UsageError for an option that does not exist.
        """
        choices = []
        changes = []
        for change in point:
            if self._composer.is_group(change.key) and not isinstance(change.value, dict):
                choices.append(self.as_override(change))
            else:
                changes.append(change)
        return tuple(choices), changes

    def as_override(self, choice: Change) -> str:
        cache_key = (choice.prefix, choice.key, repr(choice.value))
        if cache_key not in self._overrides:
            self._overrides[cache_key] = self._write(choice)
        return self._overrides[cache_key]

    def _write(self, choice: Change) -> str:
        if choice.prefix == "~" or choice.value is None:
            if choice.key == "sweep":
                return "sweep=[]"
            return f"~{choice.key}"

        if isinstance(choice.value, list):
            options = [self._checked_and_quoted(choice.key, option) for option in choice.value]
            value = f"[{','.join(options)}]"
        else:
            value = self._checked_and_quoted(choice.key, choice.value)

        # `+sweep=demo` is how Hydra users add a group; ours are all on the defaults list already.
        if choice.key in self._composer.compose((), skip_missing=True).choices:
            return f"{choice.key}={value}"
        return f"{choice.prefix}{choice.key}={value}"

    def _checked_and_quoted(self, key: str, option: object) -> str:
        group = key.partition("@")[0]
        self._composer.check_option(group, str(option))
        return json.dumps(str(option), ensure_ascii=False)
