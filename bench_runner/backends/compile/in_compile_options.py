"""Which calls of `generate` decode with the compiled step."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from bench_runner.portable.generating import option_of
from bench_runner.status import NotFast

_SOURCES = ("inputs", "input_ids", "input_features", "pixel_values", "inputs_embeds")
_TENSORS = {*_SOURCES, "attention_mask", "position_ids", "decoder_input_ids", "decoder_attention_mask", "prompt_ids"}
_TENSORS |= {"negative_prompt_ids", "negative_prompt_attention_mask", "eos_token_id", "pad_token_id", "num_frames"}
# transformers applies every other option itself, around the step.
_REFUSED = {
    "brings a cache": ("cache", "past_key_values"),
    "needs more than the logits": ("output_attentions", "output_hidden_states", "return_token_timestamps"),
    "decodes in another way": (
        "assistant_model",
        "assistant_early_exit",
        "prompt_lookup_num_tokens",
        "use_mtp",
        "custom_generate",
        "penalty_alpha",
        "dola_layers",
        "constraints",
        "force_words_ids",
        "prefill_chunk_size",
        "token_healing",
        "synced_gpus",
    ),
}


def check_call(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Raises NotFast for a call whose steps the static cache cannot take."""
    if len(args) > 2:
        raise NotFast("The call passes options by position")
    call = (tuple(args), dict(kwargs))
    for reason, names in _REFUSED.items():
        for name in names:
            value = option_of(model, call, name)
            if value is not None and value is not False:
                raise NotFast(f"With {name}, the call {reason}, which the compiled step cannot do")
    if option_of(model, call, "use_cache") is False:
        raise NotFast("The call has use_cache=False, and the compiled step has a static cache")
    kind = option_of(model, call, "cache_implementation")
    if kind not in (None, "dynamic", "static", "hybrid", "sliding_window"):
        raise NotFast(f"The call has cache_implementation={kind}, and the compiled step has a static cache")
    for name, value in kwargs.items():
        if isinstance(value, Tensor) and name not in _TENSORS:
            raise NotFast(f"The compiled step has no input {name}")


def source_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
    """Returns the call's prompt, or its encoder's input."""
    for value in (*args[:1], *map(kwargs.get, _SOURCES)):
        if isinstance(value, Tensor):
            return value
    raise NotFast("The call has neither a prompt nor an encoder's input")


def rows_of(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> int:
    """Returns how many sequences the call decodes side by side."""
    call = (tuple(args), dict(kwargs))
    copies: int = max(option_of(model, call, name) or 1 for name in ("num_beams", "num_return_sequences"))
    return len(source_of(args, kwargs)) * copies
