"""An engine: what runs the `generate` of a model of transformers, in PyTorch or in a runtime.

The model's own `generate` always runs, so it is transformers that resolves the options, and that cuts Whisper's long
recordings into windows. An engine takes over below that, in a stand-in for the model.
"""

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

BEAMS = "beam search"


class Engine:
    """The model's own code, and the base of the other engines. Several threads may call one engine."""

    # What it does by rules of its own, which may give other words than transformers' rules. It refuses a call that
    # needs one of these unless it is in `proven`.
    approximates: Collection[str] = ()
    # The approximations that are known to change some texts. A few equal ones prove nothing, so these need `max_wer`.
    changes_words: Collection[str] = ()
    proven: Collection[str] = ()

    def allow_on_trial(self, may_change_words: bool) -> None:
        """Allows the approximations whose words a check is to judge."""
        self.proven = [name for name in self.approximates if may_change_words or name not in self.changes_words]

    def running(self, model: Any) -> AbstractContextManager[Any]:
        """Yields what stands for the model during one call. The model itself is not changed."""
        return nullcontext(model)

    def generate(self, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Returns what the model's own `generate` would.

        Raises NotFast for an option that it cannot honour. It has then drawn no random number and fed no streamer,
        so the call can still go to the model's own code.
        """
        with self.running(model) as running:
            return running.generate(*args, **kwargs)

    def why_slow(self) -> str | None:
        """Returns why this thread's last call of `generate`, though answered, came down to the model's own code."""
        return None

    def logits_along(self, model: Any, inputs: Mapping[str, Tensor], tokens: Tensor) -> Tensor:
        """Returns the logits from which each of `tokens` would be chosen, as (items, tokens, vocabulary).

        `inputs` are the prompt or the encoder's input, by keyword. No logits processor has changed the result.
        """
        from transformers import GenerationMixin, LogitsProcessorList

        steps = iter(tokens.unbind(1))

        def force(_: Tensor, scores: Tensor) -> Tensor:
            return torch.full_like(scores, -torch.inf).scatter_(1, next(steps)[:, None].to(scores.device), 0.0)

        options = dict.fromkeys(("max_new_tokens", "min_new_tokens"), tokens.shape[1]) | _PLAIN_GREEDY
        if model.config.is_encoder_decoder:
            options["decoder_input_ids"] = torch.tensor([decoder_start(model)] * len(tokens), device=model.device)
        with self.running(model) as running:
            output = GenerationMixin.generate(
                running, **inputs, **options, logits_processor=LogitsProcessorList([force])
            )
        return torch.stack(output.logits, 1)


_PLAIN_GREEDY: dict[str, Any] = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "output_logits": True,
    "return_dict_in_generate": True,
}


class InTorch(Engine):
    """Generates with a module that has been cast or quantized, perhaps under autocast."""

    def __init__(self, module: Any, autocast: torch.dtype | None = None) -> None:
        self.module = module
        self._autocast = autocast

    @contextmanager
    def running(self, model: Any) -> Iterator[Any]:
        running = self.module
        if running is not model:
            running = stand_in(self.module)
            running.generation_config = model.generation_config
        with torch.autocast(running.device.type, self._autocast) if self._autocast else nullcontext():
            yield running


def stand_in(model: Any) -> Any:
    """Returns a shallow copy of the model, whose attributes and children can be replaced. It shares the weights."""
    twin = object.__new__(type(model))
    vars(twin).update(vars(model))
    vars(twin).pop("generate", None)  # which may be an export's
    twin._modules = copy.copy(model._modules)
    return twin


def decoder_start(model: Any) -> list[int]:
    """Returns the tokens that an encoder-decoder's forced sequence follows. Whisper's say: no timestamps."""
    config = model.generation_config
    start = config.decoder_start_token_id
    if start is None:
        start = config.bos_token_id
    no_timestamps = getattr(config, "no_timestamps_token_id", None)
    if no_timestamps is None:
        return [start]
    return [start, no_timestamps]
