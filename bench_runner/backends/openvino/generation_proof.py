"""Compares freshly converted graphs with their model, at sizes that were not traced.

A trace keeps one side of each branch on a size, and says nothing about it.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin

from bench_runner.backends.openvino.in_openvino_options import input_name
from bench_runner.portable.generation import Engine, decoder_start, stand_in
from bench_runner.verify.checks.difference import Difference

_CASES = ((1, 1, 1), (3, 7, 2))  # items, their length and beams
_STEPS = 3
_MOST_ERROR = 1e-3  # A wrong graph is far off. The row's own check judges the rounding.


def difference_from(model: Any, engine: Engine, source: Tensor | None) -> str | None:
    """Returns where the engine's logits are not the model's, if they are not. `source` is an encoder's input."""
    plain = stand_in(model)
    plain.generation_config = GenerationConfig(max_new_tokens=_STEPS, output_logits=True, return_dict_in_generate=True)
    if model.config.is_encoder_decoder:
        plain.generation_config.decoder_start_token_id = decoder_start(model)[0]
    for items, length, beams in _CASES:
        inputs = _inputs(model, source, items, length)
        error = Difference.of([_logits(plain, engine, inputs, beams)], [_logits(plain, Engine(), inputs, beams)]).error
        if not error <= _MOST_ERROR:
            return f"the converted graph's logits are off by {error:.1e} for a batch of {items}"
    return None


def _inputs(model: Any, source: Tensor | None, items: int, length: int) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)
    if source is not None and source.is_floating_point():
        return {input_name(model): torch.randn((items, *source.shape[1:]), generator=generator)}
    size = model.get_input_embeddings().weight.shape[0]
    tokens = torch.randint(size // 8, size // 2, (items, length), generator=generator)
    mask = torch.ones_like(tokens).triu()  # Each item has one more token of padding.
    if model.config.is_encoder_decoder:
        mask = mask.flip(1)
    return {"input_ids": tokens, "attention_mask": mask}


def _logits(model: Any, engine: Engine, inputs: dict[str, Tensor], beams: int) -> Tensor:
    token = model.config.get_text_config(decoder=True).vocab_size // 4
    with engine.running(model) as running:
        output = GenerationMixin.generate(
            running, **inputs, num_beams=beams, prefix_allowed_tokens_fn=lambda *_: [token]
        )
    return torch.stack(output.logits)
