"""Rewrites a config for a bundle, and back for the colleague's store. Its signature stays the same throughout.

A path that the signature covers as text, as among `model.kwargs`, leaves that text behind as its pin.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bench_runner.config.checkpoint_file import shards_of
from bench_runner.config.environment import map_text
from bench_runner.config.keys import files_by_content, keys_of, values_having
from bench_runner.config.pickle_file import BUNDLED_SUFFIX
from bench_runner.config.recording_file import module_path, read_facts
from bench_runner.config.roles import Role
from bench_runner.config.signature import identity, signature
from bench_runner.config.variants import with_first_values, with_its_original
from bench_runner.core import tree
from bench_runner.core.errors import UsageError
from bench_runner.core.privacy import without_paths
from bench_runner.core.targets import split_target
from bench_runner.core.tree import Tree
from bench_runner.run.bundles.archive import Source, is_safe_name
from bench_runner.run.bundles.code import CodePacker
from bench_runner.run.bundles.contents import CHANGED, Contents, may_be_the_senders
from bench_runner.run.bundles.credentials import value_without_credentials
from bench_runner.run.bundles.data_sets import DataSets, data_paths
from bench_runner.run.bundles.manifest import DATA_SET, IN_BUNDLE

_OF_THE_SENDERS_MACHINE = {"launcher": {"kind": "local"}, "output_dir": "outputs", "snapshot": None}
_WEIGHT_KEYS = ("model.checkpoint", "model.target", "model.pickle")
_SECTIONS_WITH_PATHS = ("model", "data", "suite", "verify")


class ConfigPacker:
    """Packs the files that configs name, and gives the configs their names in the bundle."""

    def __init__(self, contents: Contents, code: CodePacker, data_sets: DataSets) -> None:
        self._contents = contents
        self._code = code
        self._data_sets = data_sets

    def pack(self, plain: Tree) -> Tree:
        """Returns the config as the bundle holds it."""
        packed = self._pack_sections(plain)
        for name, helper in (packed.get("helper_keys") or {}).items():
            helper["value"] = _as_label(name, helper["value"])
        baseline = packed["baseline"]
        if baseline.get("sections") or baseline.get("first_values"):
            original = self._pack_sections(with_first_values(plain))
            if baseline.get("sections"):
                baseline["sections"] = {key: original[key] for key in (*baseline["sections"], "pins")}
            for key, value in (baseline.get("first_values") or {}).items():
                if tree.get(original, key) != tree.get(with_first_values(plain), key):
                    baseline["first_values"][key] = _as_label(key, value)
        return packed

    def _pack_sections(self, plain: Tree) -> Tree:
        packed: Tree = tree.copy(plain | _OF_THE_SENDERS_MACHINE)
        packed["save_artifact"] = False
        workdir = self._code.name_of(Path(plain["workdir"] or "."))
        packed["workdir"] = workdir and IN_BUNDLE + workdir
        covered = identity(plain)
        data = data_paths(plain)
        for section in _SECTIONS_WITH_PATHS:
            for key, value in tree.texts(plain[section], section):
                new_value: str | None
                if key in data:
                    new_value = f"{DATA_SET}{self._data_sets.number_of(plain, key, data[key])}"
                else:
                    new_value = self._pack_value(plain, key, value)
                if new_value == value:
                    continue
                if not tree.has(packed, key):
                    raise UsageError(f"{key} cannot be bundled, since the name of one of its arguments has a dot.")
                tree.put(packed, key, new_value)
                if key not in plain["pins"] and tree.get(covered, key) == value:
                    self._keep_in_signature(packed, key, value)
        if any(pin.startswith("/") for pin in packed["pins"].values()):
            keys = ", ".join(key for key, pin in packed["pins"].items() if pin.startswith("/"))
            self._contents.note(f"The signature covers the text of the path in {keys}, so the bundle spells it.")
        assert signature(packed) == signature(plain)
        return packed

    @staticmethod
    def _keep_in_signature(packed: Tree, key: str, value: str) -> None:
        if value_without_credentials(key, value) != value:
            raise UsageError(
                f"{key} holds a token or a password, which the signature covers. "
                f"Give it as '{key}=${{oc.env:NAME}}', measure again, and bundle that."
            )
        packed["pins"][key] = value

    def _pack_value(self, plain: Tree, key: str, value: str) -> str | None:
        """Returns what stands for one of a config's texts in the bundle."""
        if key in files_by_content(plain):
            return IN_BUNDLE + self._pack_pinned(key, Path(value))
        if key == "verify.input":
            return self._pack_real_input(Path(value))
        file, _, function = split_target(value)
        if file and key in keys_of(plain).having(Role.FUNCTION):
            return f"{IN_BUNDLE}{self._name_in_code(key, file)}:{function}"
        if not value.startswith(("/", "~/")):
            hidden = value_without_credentials(key, value)
            return without_paths(hidden) if key.startswith("model.overrides") else hidden
        path = Path(os.path.normpath(os.path.expanduser(value)))  # noqa: PTH111
        if key == "model.label":
            return path.name
        if key == "model.root":
            return IN_BUNDLE + self._name_in_code(key, path)
        if key == "model.name" and key in plain["pins"]:
            name = self._contents.input_name(path)
            self._contents.add_model_folder(name, path, with_weights=plain["model"]["pretrained"])
            return IN_BUNDLE + name
        return self._pack_argument(key, value, path, is_location=key in keys_of(plain).having(Role.LOCATION))

    def _name_in_code(self, key: str, path: Path) -> str:
        name = self._code.name_of(path)
        if name is None:
            raise UsageError(f"{key}: no snapshot holds {path} as it ran. Measure again, and bundle that.")
        return name

    def _pack_pinned(self, key: str, path: Path) -> str:
        """Adds a file that the signature covers, and those that must lie beside it. Returns its name."""
        name = self._contents.input_name(path)
        if name in self._contents.sources:
            return name
        self._contents.add_as_it_is(name, path, "weights" if key in _WEIGHT_KEYS else "input")
        neighbours = []
        if key == "model.checkpoint":
            neighbours = list(shards_of(path))
        elif key == "model.recording":
            neighbours = [module_path(path, read_facts(path))]
        elif key == "model.pickle":
            self._contents.sources[name + BUNDLED_SUFFIX] = Source("settings", b"")
        for file in neighbours:
            self._contents.add_as_it_is(str(Path(name).parent / os.path.relpath(file, path.parent)), file, "weights")
        return name

    def _pack_real_input(self, path: Path) -> str | None:
        if not path.exists():  # The signature does not cover it, or the check of the pins would have raised.
            self._contents.note(f"verify.input is left out, since {path.name} is gone. Outputs are checked without it.")
            return None
        name = self._contents.input_name(path)
        self._contents.add_as_it_is(name, path, "input")
        if self._code.named_files.has_changed(path):
            self._contents.note(f"{name}, which is verify.input, was written after the run.")
        return IN_BUNDLE + name

    def _pack_argument(self, key: str, value: str, path: Path, is_location: bool) -> str:
        """Adds the file that an absolute path among the arguments names. One that is left out leads nowhere."""
        name = self._code.name_of(path)
        if name is None:
            if not (may_be_the_senders(path) or is_location or path.suffix):
                return value_without_credentials(key, value)
            name = self._contents.input_name(path)
        if not self._code.has_folder(name):
            self._code.named_files.add(name, path, is_argument=True)
        if key == "model.config":  # It is only there to be read, since the config has its contents.
            self._contents.left_out.pop(name, None)
        elif self._contents.left_out.get(name) == CHANGED:
            raise UsageError(f"{key}: {path} was written after the run. Measure again, and bundle that.")
        return IN_BUNDLE + name


def _as_label(key: str, value: Any) -> Any:
    """Returns a value that only tells rows apart, without its folders and credentials."""
    if isinstance(value, dict):
        return {name: _as_label(name, item) for name, item in value.items()}
    return map_text(without_paths(value), lambda text: value_without_credentials(key, text))


def data_set_numbers(packed: Tree) -> set[str]:
    """Returns the numbers of the data sets that a bundle's config reads."""
    texts = (text for _, text in tree.texts(packed, "config"))
    return {text.removeprefix(DATA_SET) for text in texts if text.startswith(DATA_SET)}


def stray_path(packed: Tree) -> str | None:
    """Returns a path of a bundle's config that does not lead into the bundle. `bundle` writes none."""
    for config in with_its_original(packed):
        locations = values_having(config, Role.LOCATION).values()
        for text in locations:
            is_path = text.startswith(("/", "~")) or ".." in text.split("/")
            if is_path and not text.startswith((IN_BUNDLE, DATA_SET)):
                return str(text)
    for _, text in tree.texts(packed, "config"):
        if text.startswith(IN_BUNDLE) and not is_safe_name(text.removeprefix(IN_BUNDLE)):
            return text
    return None


def unpacked_config(packed: Tree, folder: Path, copies: Mapping[str, Path]) -> Tree:
    """Returns a bundle's config with the paths of the folder that it is unpacked in, and of the data sets' copies."""

    def local(text: str) -> str:
        if text.startswith(IN_BUNDLE):
            return f"{folder}/{text.removeprefix(IN_BUNDLE)}"
        if text.startswith(DATA_SET):
            return str(copies.get(text.removeprefix(DATA_SET), text))
        return text

    plain: Tree = map_text(packed | _OF_THE_SENDERS_MACHINE, local)
    return plain
