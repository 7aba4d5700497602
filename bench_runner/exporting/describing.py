"""Describes the user's own module, within the measured one, for an export's `apply`."""

import copy
import inspect
import time
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from bench_runner.backends.workload import Inputs
from bench_runner.benchmarks.generation.forced import first_window, inputs_by_name
from bench_runner.exporting.identifying import identity_of
from bench_runner.exporting.keywords import keywords_of
from bench_runner.exporting.members import Member
from bench_runner.exporting.probing import probe_of, smaller_first
from bench_runner.portable.arguments import Arguments, Called, CallForm, Logits, TensorsOnly
from bench_runner.portable.binding import Binding, Keywords, by_name
from bench_runner.portable.calling import Argument
from bench_runner.portable.exported_module import ExportedModule
from bench_runner.portable.generation import decoder_start
from bench_runner.portable.generation_path import ExportedGenerator
from bench_runner.portable.outputs import members_of
from bench_runner.portable.probe import Probe
from bench_runner.portable.twins import HOOKS, name_of_hook
from bench_runner.separation.demucs.family import Bag
from bench_runner.status import Unsupported

_SLOW_PROBE_S = 0.05  # A quicker one gains nothing from having its operations compared.
_PROBED_TOKENS = 8


class CannotApply(Exception):
    """The export's program cannot stand for the user's own method. The message says why, as a clause."""


def describe(
    measured: nn.Module,
    member: Member,
    binding: Binding,
    inputs: Inputs,
    may_share_weights: bool,
    autocast: torch.dtype | None,
) -> ExportedModule:
    """Returns what `apply` needs. `measured` is a fresh copy of the saved module, and `inputs` are a real call's."""
    if member.keeps_state:
        raise CannotApply("the model keeps a state from one call to the next, which your module would lack. Use load()")
    if isinstance(measured, Bag):
        raise CannotApply("apply_model calls each model of a bag by itself. Measure it with suite=track")
    module, method = _users_method(measured)
    function = module if method == "forward" else getattr(module, method)
    if method == "forward" and _has_hooks_of_its_own(module):
        raise CannotApply("the program includes the model's own forward hooks, which would run twice. Use load()")

    def call_as_measured() -> None:
        args, kwargs = binding.form.filled([x.clone() for x in inputs])
        function(*args, **kwargs)

    identity = identity_of(module, call_as_measured)
    probe, output, small_inputs = _smallest_probe(function, binding.form, member.arguments, inputs)
    start = time.perf_counter()
    updated_argument = _updated_argument(function, binding, small_inputs)
    is_probe_slow = time.perf_counter() - start > _SLOW_PROBE_S
    keywords = Keywords()
    if method == "forward":
        keywords = keywords_of(module, by_name(binding.signature, *binding.form.filled(small_inputs)))
    names_outputs = isinstance(measured, TensorsOnly | Logits)
    if names_outputs:
        _require_whole_output(measured, output)
    adapter = None
    if isinstance(measured, Called) and member.recipe.takes_module:
        adapter = _without_model(measured, method)
    exported = ExportedModule(
        identity=identity,
        # Without them, it shows what the user's config makes of a keyword that is left out.
        probe=replace(
            probe, form=CallForm(tuple(part for part in probe.form.parts if part[0] not in keywords.optional))
        ),
        binding=binding,
        keywords=keywords,
        method=method,
        device=inputs[0].device,
        adapter=adapter,
        names_outputs=names_outputs,
        shares_weights=may_share_weights,
        autocast=autocast,
        updated_argument=updated_argument,
    )
    if is_probe_slow:
        return exported.with_operations(module)
    return exported


def describe_generator(
    model: Any, call: Arguments, may_share_weights: bool, autocast: torch.dtype | None
) -> ExportedModule:
    """Returns what `apply` needs to replace `generate`. `model` is a fresh copy of the saved one."""
    if _has_hooks_of_its_own(model):
        raise Unsupported("The model has forward hooks of its own, which an engine would skip. Measure it without.")

    def logits_of(**inputs: Tensor) -> Any:
        return model(**inputs).logits

    for inputs in _inputs_to_probe(model, call):
        form = CallForm.of_tensors(list(inputs))
        start = time.perf_counter()
        probed = probe_of(logits_of, form, tuple(inputs.values()))
        if probed:
            break
    else:
        raise Unsupported("The model gives no logits for a synthetic input, by which `apply` would recognise it.")
    is_probe_slow = time.perf_counter() - start > _SLOW_PROBE_S
    probe, _ = probed
    exported = ExportedGenerator(
        identity=identity_of(model, lambda: probe.output_of(logits_of, model.device, torch.float32)),
        probe=probe,
        binding=Binding(form, inspect.Signature(), implied={}),
        keywords=Keywords(),
        method="generate",
        device=model.device,
        adapter=None,
        names_outputs=False,
        shares_weights=may_share_weights,
        autocast=autocast,
    )
    if is_probe_slow:
        return exported.with_operations(model)
    return exported


def _inputs_to_probe(model: Any, call: Arguments) -> Iterator[dict[str, Tensor]]:
    """Yields the arguments of one forward pass: the start of one prompt, and then all of a call's input."""
    inputs = first_window(model, inputs_by_name(model, call))
    inputs = {name: x.float() if x.is_floating_point() else x for name, x in inputs.items()}
    name = model.main_input_name if model.main_input_name in inputs else next(iter(inputs))
    short = inputs[name][:1]
    if not short.is_floating_point():
        short = short[:, -_PROBED_TOKENS:]
    for chosen in ({name: short}, inputs):
        if model.config.is_encoder_decoder:
            tokens = [*decoder_start(model), model.config.get_text_config(decoder=True).vocab_size // 4]
            chosen["decoder_input_ids"] = torch.tensor([tokens] * len(chosen[name]), device=model.device)
        yield chosen


def class_name_of(measured: nn.Module) -> str:
    """Returns the name of the class that `run.py` looks out for."""
    try:
        module, _ = _users_method(measured)
    except CannotApply:
        module = measured.get_submodule("inner")
    return type(module).__name__


def _updated_argument(function: Any, binding: Binding, inputs: Inputs) -> tuple[str, list[Any]] | None:
    """Returns the dict argument that a call writes to and returns, as sentence-transformers does, with those keys."""
    args, kwargs = binding.form.filled([x.clone() for x in inputs])
    containers = {
        name: (value, dict(members_of(value)))
        for name, value in by_name(binding.signature, args, kwargs).items()
        if isinstance(value, Mapping | list)
    }
    output = function(*args, **kwargs)
    updated = None
    for name, (container, before) in containers.items():
        after = dict(members_of(container))
        keys = [key for key, member in after.items() if key not in before or member is not before[key]]
        has_lost_keys = not before.keys() <= after.keys()
        if output is container and isinstance(container, MutableMapping) and not has_lost_keys:
            updated = (name, keys)
        elif keys or has_lost_keys:
            raise CannotApply(f"the model changes its argument {name}, which the program does not. Use load()")
    return updated


def _users_method(measured: nn.Module) -> tuple[nn.Module, str]:
    """Returns the module whose method was measured, and that method's name."""
    if not isinstance(measured, Called):
        return measured, "forward"
    if not measured.method:
        return measured.inner, "forward"
    target = attrgetter(measured.method)(measured.inner)
    if isinstance(target, nn.Module):
        return target, "forward"
    path, _, name = measured.method.rpartition(".")
    owner = attrgetter(path)(measured.inner) if path else measured.inner
    if not isinstance(owner, nn.Module):
        raise CannotApply(f"{measured.method} is no method of a module. Use load()")
    return owner, name


def _has_hooks_of_its_own(module: nn.Module) -> bool:
    """torch's own hooks, such as that of weight_norm, only compute a weight again."""
    hooks = [hook for kind in HOOKS for hook in getattr(module, kind).values() if name_of_hook(hook)]
    return not all(str(getattr(hook, "__module__", "")).startswith("torch.nn.utils") for hook in hooks)


def _smallest_probe(
    function: Any, form: CallForm, arguments: Sequence[Argument], inputs: Inputs
) -> tuple[Probe, Any, Inputs]:
    """Returns the probe, the output for it, and real inputs of its shapes."""
    for smaller in smaller_first(arguments, inputs):
        probed = probe_of(function, form, smaller)
        if probed:
            return *probed, smaller
    raise CannotApply("the model gives no numbers for a synthetic input, by which it is recognised. Use load()")


def _require_whole_output(measured: nn.Module, output: Mapping[str, Any]) -> None:
    """Raises unless the measured module returns all that the model does."""
    left_out = [name for name, value in output.items() if not isinstance(value, Tensor)]
    if isinstance(measured, Logits):
        left_out = [name for name in output if name != "logits"]
    if left_out:
        raise CannotApply(f"the model also returns {', '.join(left_out)}, which the program does not. Use load()")


def _without_model(measured: Called, method: str) -> Called:
    adapter = copy.copy(measured)
    adapter._modules = dict(measured._modules) | {"inner": nn.Identity()}
    adapter.method = None if method == "forward" else method
    return adapter
