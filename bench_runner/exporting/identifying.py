"""Records what makes a module the exported one: its weights, its layers, and the attributes that a call reads."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn

from bench_runner.portable.identity import (
    Attribute,
    Identity,
    Weight,
    as_text,
    attributes_of,
    layers_of,
    parameter_count,
    state_of,
)
from bench_runner.portable.twins import hooks_on

_ONLY_IN_TRAINING = re.compile(r"drop|gradient_checkpointing|momentum", re.IGNORECASE)
# These choose how a result is computed, or what comes beside it. The probe judges them.
_NOT_THE_RESULT = re.compile(r"_implementation|use_cache|inplace|_hooks_installed")
_IS_NO_WEIGHT = re.compile(r"num_batches_tracked$")


def identity_of(module: nn.Module, run: Callable[[], object]) -> Identity:
    """Describes a module that has not been called yet. `run` calls it."""
    attributes = list(attributes_of(module))
    texts = {attribute.path: _marks(attribute.value) for attribute in attributes}
    weights = {name: Weight.of(x) for name, x in state_of(module).items()}
    buffers = {name: (x, _marks(x)) for name, x in module.named_buffers(remove_duplicate=False)}
    hooks = {name: list(hooks_on(layer)) for name, layer in module.named_modules()}
    with _reads_recorded(attributes) as was_read:
        run()

    now = {attribute.path: _marks(attribute.value) for attribute in attributes_of(module)}
    read = [
        attribute
        for attribute in attributes
        if was_read(attribute) and now.get(attribute.path) == texts[attribute.path] and _matters_in_eval(attribute)
    ]
    after = module.named_buffers(remove_duplicate=False)
    written = [name for name, x in after if name not in buffers or _marks(x) != buffers[name][1]]
    unchecked = {*written, *getattr(module, "unused_weights", ()), *filter(_IS_NO_WEIGHT.search, buffers)}
    return Identity(
        class_name=type(module).__name__,
        weights={name: weight for name, weight in weights.items() if name not in unchecked},
        unchecked=frozenset(unchecked),
        parameter_count=parameter_count(module),
        layers=layers_of(module),
        attributes={attribute.path: as_text(attribute.value) for attribute in read if _must_be_equal(attribute)},
        watched=frozenset(attribute.path for attribute in read),
        hooks={name: names for name, names in hooks.items() if names},
        training=frozenset(name for name, layer in module.named_modules() if layer.training),
    )


def _marks(value: object) -> object:
    """Returns what shows that a value has been written to or replaced."""
    if isinstance(value, Tensor):
        return id(value), value._version, Weight.of(value)  # BatchNorm writes without a new version.
    return as_text(value)


def _matters_in_eval(attribute: Attribute) -> bool:
    layer, _ = attribute.route[0]
    if isinstance(layer, nn.modules.dropout._DropoutNd):
        return layer.training
    return not _ONLY_IN_TRAINING.search(attribute.key) or bool(getattr(layer, "training", False))


def _must_be_equal(attribute: Attribute) -> bool:
    """A path is another on each machine, and must not be in an export."""
    is_path = not isinstance(attribute.value, Tensor) and bool(re.search(r"[/\\]", as_text(attribute.value)))
    return not is_path and not _NOT_THE_RESULT.search(attribute.key)


@contextmanager
def _reads_recorded(attributes: Sequence[Attribute]) -> Iterator[Callable[[Attribute], bool]]:
    """Records what is read meanwhile, and yields the test of whether an attribute was.

    Within a built-in object, such as a dict, nothing can be seen. So all that it holds counts as read.
    """
    reads: set[tuple[int, object]] = set()
    owners = {id(owner): owner for attribute in attributes for owner, _ in attribute.route}

    def recording(method: Callable[..., Any]) -> Callable[..., Any]:
        def record(owner: object, key: object, *others: Any) -> Any:
            if id(owner) in owners and isinstance(key, str):
                reads.add((id(owner), key))
                reads.add((id(owner), getattr(type(owner), "attribute_map", {}).get(key)))  # of transformers' configs
            return method(owner, key, *others)

        return record

    watched = set()
    methods = {
        (kind, name): getattr(kind, name)
        for kind in set(map(type, owners.values()))
        for name in (("__getitem__", "get") if issubclass(kind, dict) else ("__getattribute__",))
    }
    with ExitStack() as patches:
        for (kind, name), method in methods.items():
            with suppress(TypeError):
                patches.enter_context(patch.object(kind, name, recording(method)))
                watched.add(kind)
        yield lambda attribute: all(
            type(owner) not in watched or (id(owner), key) in reads for owner, key in attribute.route
        )
