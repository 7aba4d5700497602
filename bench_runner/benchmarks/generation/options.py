"""The options of a call of `generate`, which come from its keywords, their config and the model's own."""

import copy
from typing import Any

from bench_runner.benchmarks.spec import GenerateSpec
from bench_runner.portable.arguments import Arguments
from bench_runner.portable.generating import option_of

DEFAULT_NEW_TOKENS = 64  # in free decoding, for a model with no limit of its own
_LENGTHS = ("max_length", "max_new_tokens", "min_length", "min_new_tokens")


def added_options(model: Any, call: Arguments, options: GenerateSpec, is_recorded: bool) -> dict[str, Any]:
    """Returns the keywords that each call gets in free decoding. A script's calls keep the length that they had."""
    added = dict(options.kwargs or {})
    has_limit = any(name in added or option_of(model, call, name) for name in ("max_length", "max_new_tokens"))
    if options.new_tokens:
        added["max_new_tokens"] = options.new_tokens
    elif not (has_limit or is_recorded):
        added["max_new_tokens"] = DEFAULT_NEW_TOKENS
    return added


def describe_decoding(model: Any, call: Arguments) -> str:
    """Returns the options that decide how much work a call is, in words."""
    beams = option_of(model, call, "num_beams") or 1
    parts = []
    if beams > 1:
        parts.append(f"{beams} beams")
    if option_of(model, call, "do_sample"):
        parts.append("sampled")
    parts = parts or ["greedy"]
    new_tokens = option_of(model, call, "max_new_tokens")
    length = option_of(model, call, "max_length")
    if new_tokens:
        parts.append(f"up to {new_tokens} new tokens")
    elif length:
        parts.append(f"up to {length} tokens")
    for name in ("language", "task"):
        value = option_of(model, call, name)
        if value:
            parts.append(f"{name} {value}")
    if option_of(model, call, "return_timestamps"):
        parts.append("timestamps")
    return ", ".join(parts)


def with_options(call: Arguments, **options: Any) -> Arguments:
    """Returns the call with these options. They go into a copy of its generation config, if it brings one."""
    args, kwargs = call
    if kwargs.get("generation_config") is None:
        return args, kwargs | options
    config = copy.deepcopy(kwargs["generation_config"])
    config.update(**options)
    return args, {name: value for name, value in kwargs.items() if name not in options} | {"generation_config": config}


def with_new_tokens(model: Any, call: Arguments, count: int) -> Arguments:
    """Returns the call as one that makes exactly that many tokens."""
    args, kwargs = call
    kwargs = {name: value for name, value in kwargs.items() if name not in _LENGTHS}
    lengths: dict[str, int | None] = {"max_new_tokens": count, "min_new_tokens": count}
    if kwargs.get("generation_config") is not None:
        lengths["max_length"] = None
    if model.config.model_type == "whisper":  # which would go on to the next window
        kwargs["force_unique_generate_call"] = True
    return with_options((args, kwargs), **lengths)


def up_to_first_token(model: Any, call: Arguments) -> Arguments:
    """Returns the call as one that ends with its first token."""
    return with_new_tokens(model, call, 1)
