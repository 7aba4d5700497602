"""Tells from the source whether a call's inputs depend on its earlier results, as in an RNN or an RL loop.

Tensors cannot tell: such a dependence often passes through Python numbers, or through an environment's state.
So the loop's body is walked twice, following the variables that hold something of the call's result.
"""

import ast
from dataclasses import dataclass, field

from bench_runner.profiling.findings.observed import StackEntry
from bench_runner.profiling.findings.source import Comprehension, SourceFile, Sources, spans

_ONLY_REPORTS = ("set_postfix", "set_postfix_str", "set_description", "write", "log", "info", "debug", "add_scalar")
_HIDDEN_STATE = "*"  # stands for every variable


def can_be_batched(stack: list[StackEntry], sources: Sources, *, has_loader_of_single_items: bool) -> bool:
    """Returns whether a loop makes the call with inputs that are all known beforehand."""
    changed: set[str] = set()
    changes_arguments = False
    for entry in stack:
        source = sources[entry.file]
        loops = source.loops(entry.line)
        if not entry.is_users and (has_loader_of_single_items or not loops):
            continue
        flow = _Flow(source, entry, changed_by_call=changed, call_changes_arguments=changes_arguments)
        function = source.function(entry.line)
        if loops:
            flow.walk(loops[-1])
        elif function is not None:
            changes_arguments = flow.walk_twice(function)
            changed = flow.tainted
        if flow.feeds_back:
            return False
        if loops and entry.is_users:
            return True
    return has_loader_of_single_items


@dataclass
class _Flow:
    """Follows a call's result through one frame's code. Variables are dotted names, such as `self.state`."""

    source: SourceFile
    entry: StackEntry
    changed_by_call: set[str]  # the globals and attributes in which the frames within keep the result
    call_changes_arguments: bool
    tainted: set[str] = field(default_factory=set)
    feeds_back: bool = False

    def __post_init__(self) -> None:
        calls = [node for node in self.source.around(self.entry.line) if isinstance(node, ast.Call)]
        exact = [call for call in calls if (call.end_lineno, call.end_col_offset) == self.entry.call_end]
        self._calls = exact or calls
        self._modules = set()
        self._stateful_functions = set()
        for node in ast.walk(self.source.tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                self._modules |= {(alias.asname or alias.name).partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.FunctionDef) and _declared_outside(node):
                self._stateful_functions.add(node.name)

    def walk_twice(self, function: ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
        """Walks two calls of the function. Returns whether it keeps the result in one of its arguments."""
        assigned = {node.id for node in ast.walk(function) if isinstance(node, ast.Name) and _is_stored(node)}
        local = assigned - _declared_outside(function)
        for _ in range(2):
            self._walk_all(function.body, is_controlled=False)
            self.tainted = {name for name in self.tainted if name.partition(".")[0] not in local}
        parameters = {argument.arg for argument in (*function.args.args, *function.args.kwonlyargs)} - {"self"}
        return any(name.partition(".")[0] in parameters for name in self.tainted)

    def walk(self, node: ast.AST, is_controlled: bool = False) -> None:
        """`is_controlled` says that the result decides whether the node runs."""
        if isinstance(node, ast.For | ast.AsyncFor):
            for _ in range(2):
                self._assign(node.target, self._evaluate(node.iter, is_controlled))
                self._walk_all(node.body, is_controlled)
        elif isinstance(node, ast.While):
            for _ in range(2):
                self._walk_all(node.body, self._evaluate(node.test, is_controlled))
            # Whether there is a next call then depends on this one.
            self.feeds_back |= spans(node, self.entry.line) and self._evaluate(node.test, is_controlled=False)
        elif isinstance(node, ast.If):
            is_controlled = self._evaluate(node.test, is_controlled)
            before = set(self.tainted)
            self._walk_all(node.body, is_controlled)
            after_body = self.tainted
            self.tainted = before
            self._walk_all(node.orelse, is_controlled)
            self.tainted |= after_body
        elif isinstance(node, ast.Assign):
            is_tainted = self._evaluate(node.value, is_controlled)
            for target in node.targets:
                self._assign(target, is_tainted)
        elif isinstance(node, ast.AnnAssign | ast.AugAssign) and node.value is not None:
            is_tainted = self._evaluate(node.value, is_controlled)
            if is_tainted or isinstance(node, ast.AnnAssign):
                self._assign(node.target, is_tainted)
        elif isinstance(node, Comprehension):
            for _ in range(2):
                self._evaluate(node, is_controlled)
        elif isinstance(node, ast.expr):
            self._evaluate(node, is_controlled)
        elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            for child in ast.iter_child_nodes(node):
                self.walk(child, is_controlled)

    def _walk_all(self, statements: list[ast.stmt], is_controlled: bool) -> None:
        for statement in statements:
            self.walk(statement, is_controlled)

    def _evaluate(self, node: ast.AST, is_controlled: bool) -> bool:
        """Returns whether the expression's value depends on the result, and notes what it changes."""
        if isinstance(node, ast.Name | ast.Attribute) and _dotted(node) is not None:
            return is_controlled or self._is_tainted(_dotted(node) or "")
        parts = [self._evaluate(child, is_controlled) for child in ast.iter_child_nodes(node)]
        is_tainted = is_controlled or any(parts)
        if isinstance(node, ast.NamedExpr):
            self._assign(node.target, is_tainted)
        if not isinstance(node, ast.Call):
            return is_tainted
        if node in self._calls:
            self._make_the_call(node)
            return True
        if is_controlled or any(parts[1:]):
            self._pass_result_to(node.func)
        return is_tainted

    def _make_the_call(self, call: ast.Call) -> None:
        arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
        inputs = {name for argument in arguments for name in _variables(argument)} - self._modules
        self.feeds_back |= any(self._is_tainted(name) for name in inputs | _variables(call.func))
        for name in self.changed_by_call:
            root, _, attribute = name.partition(".")
            if root != "self":
                self.tainted.add(name)
            elif isinstance(call.func, ast.Attribute):
                self.tainted.add(f"{_dotted(call.func.value)}.{attribute}")
        if self.call_changes_arguments:
            self.tainted |= inputs

    def _pass_result_to(self, function: ast.expr) -> None:
        if isinstance(function, ast.Name) and function.id in self._stateful_functions:
            self.tainted.add(_HIDDEN_STATE)
        if isinstance(function, ast.Attribute) and function.attr not in _ONLY_REPORTS:
            owner = _owner(function.value)
            if owner is not None and owner.partition(".")[0] not in self._modules:
                self.tainted.add(owner)

    def _assign(self, target: ast.expr, is_tainted: bool) -> None:
        if isinstance(target, ast.Tuple | ast.List):
            for element in target.elts:
                self._assign(element, is_tainted)
            return
        name = _owner(target)
        if name is None:
            return
        if is_tainted:
            self.tainted.add(name)
        elif not isinstance(target, ast.Subscript):
            self.tainted.discard(name)

    def _is_tainted(self, name: str) -> bool:
        if _HIDDEN_STATE in self.tainted:
            return True
        return any(f"{name}.".startswith(f"{other}.") or other.startswith(f"{name}.") for other in self.tainted)


def _dotted(node: ast.expr) -> str | None:
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute) and _dotted(node.value) is not None:
        return f"{_dotted(node.value)}.{node.attr}"
    return None


def _owner(node: ast.expr) -> str | None:
    """Returns the variable that holds the expression's object, such as `envs` for `envs[i].state`."""
    while _dotted(node) is None and isinstance(node, ast.Subscript | ast.Starred | ast.Attribute):
        node = node.value
    return _dotted(node)


def _variables(node: ast.AST) -> set[str]:
    if isinstance(node, ast.Name | ast.Attribute) and _dotted(node) is not None:
        return {_dotted(node) or ""}
    return {name for child in ast.iter_child_nodes(node) for name in _variables(child)}


def _is_stored(name: ast.Name) -> bool:
    return isinstance(name.ctx, ast.Store)


def _declared_outside(function: ast.AST) -> set[str]:
    return {name for node in ast.walk(function) if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}
