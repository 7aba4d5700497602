"""A past Demucs experiment, from the arguments that planning resolved."""

import ast
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from bench_runner.models.checkpoints.safe_pickle import read_checkpoint
from bench_runner.models.missing_packages import install_advice
from bench_runner.models.model import Model
from bench_runner.models.user_code import prefer_checkout
from bench_runner.separation.demucs.family import as_model, class_of, load_package_weights
from bench_runner.separation.dora.spec import DoraModel


def build(config: DoraModel) -> Model:
    module, warnings = _module(config)
    facts: dict[str, Any] = {}
    if config.checkpoint:
        package = read_checkpoint(Path(config.checkpoint), config.trust_checkpoint)
        facts = load_package_weights(module, package, config)
    facts["warnings"] = [*warnings, *facts.get("warnings", ())]
    return replace(
        as_model(module, config.loss, config.training_length_s, keep_padding=bool(config.checkpoint)), facts=facts
    )


def _module(config: DoraModel) -> tuple[nn.Module, list[str]]:
    """From the checkout's code. If that lacks a library, the package stands in, provided that its code is the same."""
    assert config.architecture is not None and config.arguments is not None
    if config.libraries:
        return class_of(config.architecture)(**config.arguments), []
    prefer_checkout(Path(config.root), "demucs")
    try:
        own = class_of(config.architecture)
    except Exception as error:
        if not (advice := install_advice(error)):  # a mistake in the checkout's own code
            raise
        _leave_checkout(Path(config.root))
        try:
            module = class_of(config.architecture)(**config.arguments)
        except (ImportError, TypeError):  # There is no package, or the checkout has arguments of its own.
            raise error from None
        if differing := _differing_file(Path(config.root)):
            raise ImportError(
                f"The checkout's model does not import: {advice} "
                f"The demucs package cannot stand in for it, since its {differing} is another."
            ) from error
        return module, [f"The demucs package's code stands in for the checkout's, which is the same: {advice}"]
    return own(**config.arguments), []


def _differing_file(root: Path) -> str | None:
    """Among the package's modules that the model has imported."""
    for name, module in list(sys.modules.items()):
        own = root / f"{name.replace('.', '/')}.py"
        if name.startswith("demucs.") and own.is_file() and _statements(own) != _statements(Path(str(module.__file__))):
            return own.name
    return None


def _statements(file: Path) -> list[str]:
    """Less comments, docstrings and imports, which change no result."""
    tree = ast.parse(file.read_bytes())
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [one for one in body if not isinstance(one, ast.Import | ast.ImportFrom) and not _is_text(one)]
    return list(map(ast.dump, tree.body))


def _is_text(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _leave_checkout(root: Path) -> None:
    sys.path[:] = [folder for folder in sys.path if Path(folder).resolve() != root.resolve()]
    for name in [name for name in sys.modules if name.partition(".")[0] == "demucs"]:
        del sys.modules[name]
