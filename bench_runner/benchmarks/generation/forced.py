"""A model's logits along a forced sequence. In free decoding, one token that flipped would change all the rest."""

from typing import Any

import torch
from torch import Tensor, nn

from bench_runner.portable.arguments import Arguments, CallForm
from bench_runner.portable.generation import Engine, decoder_start

_OF_THE_DECODER = ("decoder_input_ids", "decoder_attention_mask", "prompt_ids", "negative_prompt_ids")


def inputs_by_name(model: Any, call: Arguments) -> dict[str, Tensor]:
    """Returns a call's prompt or encoder input, with the tensors that go with it."""
    args, kwargs = call
    inputs = {name: x for name, x in kwargs.items() if isinstance(x, Tensor) and name not in _OF_THE_DECODER}
    if args:
        inputs[model.main_input_name] = args[0]
    elif "inputs" in inputs:
        inputs[model.main_input_name] = inputs.pop("inputs")
    return inputs


def prompt_length(model: Any, call: Arguments) -> int:
    """Returns how many of the decoder's positions are taken before its first new token."""
    if model.config.is_encoder_decoder:
        return 1
    prompt = inputs_by_name(model, call).get("input_ids")
    return 0 if prompt is None else prompt.shape[-1]


def most_positions(model: Any) -> int | None:
    decoder = model.config.get_text_config(decoder=True)
    return getattr(decoder, "max_target_positions", None) or getattr(decoder, "max_position_embeddings", None)


def window_of(model: Any) -> int | None:
    """Returns the frames that Whisper's encoder takes at once, or None for another model."""
    if model.config.model_type != "whisper":
        return None
    return int(2 * model.config.max_source_positions)


def first_window(model: Any, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns the inputs as one pass of the model takes them. Whisper's are cut or padded to its window."""
    window = window_of(model)
    if not window:
        return inputs
    features = inputs["input_features"]
    return {"input_features": nn.functional.pad(features, (0, window - features.shape[-1]))}


def forced_logits(engine: Engine, model: Any, call: Arguments, count: int, seed: int) -> Tensor:
    """Returns the logits for that many seeded tokens after the call's prompt, or for as many as there is room for."""
    inputs = first_window(model, inputs_by_name(model, call))
    limit = most_positions(model)
    if limit:
        taken = len(decoder_start(model)) if model.config.is_encoder_decoder else prompt_length(model, call)
        count = max(1, min(count, limit - taken))
    size = model.config.get_text_config(decoder=True).vocab_size
    shape = (len(next(iter(inputs.values()))), count)
    # Special tokens lie at the vocabulary's ends.
    tokens = torch.randint(size // 8, size // 2, shape, generator=torch.Generator().manual_seed(seed))
    return engine.logits_along(model, inputs, tokens)


class ForcedLogits(nn.Module):
    """The model as a module of flat tensors, which quantizers and the check of layers can run."""

    def __init__(self, inner: nn.Module, form: CallForm, count: int, seed: int) -> None:
        super().__init__()
        self.inner = inner
        self.training = False
        self.form = form
        self.engine = Engine()
        self._count = count
        self._seed = seed

    def forward(self, *tensors: Tensor) -> Tensor:
        return forced_logits(self.engine, self.inner, self.form.filled(tensors), self._count, self._seed)
