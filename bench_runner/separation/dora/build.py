"""Builds the model of a past Demucs experiment, from the arguments that planning resolved."""

import ast
import sys
from dataclasses import replace
from pathlib import Path

from torch import nn

from bench_runner.core.columns import Figures
from bench_runner.models.checkpoints.safe_pickle import read_checkpoint
from bench_runner.models.imports.missing_packages import install_advice
from bench_runner.models.imports.user_code import forget_package, prefer_checkout
from bench_runner.models.model import Model
from bench_runner.separation.demucs.family import as_model, class_of, load_package_weights
from bench_runner.separation.dora.spec import DoraModel


def build(config: DoraModel) -> Model:
    module, warnings = _build_module(config)
    facts: Figures = {}
    if config.checkpoint:
        package = read_checkpoint(Path(config.checkpoint), config.trust_checkpoint)
        facts = load_package_weights(module, package, config)
    facts["warnings"] = [*warnings, *facts.get("warnings", ())]
    model = as_model(module, config.loss, config.training_length_s, keep_padding=bool(config.checkpoint))
    return replace(model, facts=facts)


def _build_module(config: DoraModel) -> tuple[nn.Module, list[str]]:
    """The module, from the checkout's code, and warnings.

    If that code lacks a library, the installed package stands in for it, provided that its code is the same.
    """
    assert config.architecture is not None and config.arguments is not None
    if config.libraries:  # The checkout has only configs.
        return class_of(config.architecture)(**config.arguments), []
    root = Path(config.root)
    prefer_checkout(root, "demucs")
    try:
        checkout_class = class_of(config.architecture)
    except Exception as error:
        advice = install_advice(error)
        if not advice:  # a mistake in the checkout's own code
            raise
        _leave_checkout(root)
        try:
            module = class_of(config.architecture)(**config.arguments)
        except (ImportError, TypeError):  # There is no package, or the checkout has arguments of its own.
            raise error from None
        differing = _differing_file(root)
        if differing:
            raise ImportError(
                f"The checkout's model does not import: {advice} "
                f"The demucs package cannot stand in for it, since its {differing} is another."
            ) from error
        return module, [f"The demucs package's code stands in for the checkout's, which is the same: {advice}"]
    return checkout_class(**config.arguments), []


def _leave_checkout(root: Path) -> None:
    """Makes the next import of demucs find the installed package."""
    sys.path[:] = [folder for folder in sys.path if Path(folder).resolve() != root.resolve()]
    forget_package("demucs")


def _differing_file(root: Path) -> str | None:
    """The name of an imported file of the installed package whose code differs from the checkout's, if any."""
    for name, module in list(sys.modules.items()):
        if not name.startswith("demucs."):
            continue
        in_checkout = root / f"{name.replace('.', '/')}.py"
        if in_checkout.is_file() and _statements(in_checkout) != _statements(Path(str(module.__file__))):
            return in_checkout.name
    return None


def _statements(file: Path) -> list[str]:
    """A file's code without comments, docstrings and imports, which change no result."""
    tree = ast.parse(file.read_bytes())
    for node in ast.walk(tree):
        body = getattr(node, "body", None)
        if isinstance(body, list):
            body[:] = filter(_can_change_results, body)
    return list(map(ast.dump, tree.body))


def _can_change_results(statement: ast.stmt) -> bool:
    is_docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return not (is_docstring or isinstance(statement, ast.Import | ast.ImportFrom))
