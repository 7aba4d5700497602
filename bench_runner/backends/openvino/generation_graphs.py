"""Converts a model that generates into the graphs that `in_openvino_generation` runs, with transformers' exporter.

The exporter's own `export_for_generation` traces the prompt and the next token apart, which holds the weights twice,
projects every position of a prompt, and reorders the encoder's keys with each token. So two small modules around the
model's `forward` are exported instead.
"""

import inspect
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import openvino
import torch
from torch import Tensor, nn
from torch.export import Dim
from transformers import DynamicCache, EncoderDecoderCache
from transformers.exporters import OpenVINOConfig, OpenVINOExporter
from transformers.modeling_outputs import BaseModelOutput

from bench_runner.backends.openvino.grouped_queries import repeat_heads_fusably
from bench_runner.backends.openvino.in_openvino_generation import DECODER, ENCODER
from bench_runner.backends.openvino.narrow_weights import save_with_narrow_weights
from bench_runner.backends.openvino.shared_keys import share_keys_among_beams

# The traced sizes. They differ from each other, and from 0 and 1, which `torch.export` would take as fixed.
_ROWS = 2
_NEW = 3
_PAST = 4
_SOURCE = 5
_KEPT = (1, 2)

Axes = Mapping[str, tuple[int, ...]]  # for each input, the axes of any size


class Encoder(nn.Module):
    """The encoder, and the keys and values that the decoder's layers project from its output."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, source: Tensor, source_mask: Tensor | None = None) -> dict[str, Any]:
        masks = {}
        if source_mask is not None:
            masks["attention_mask"] = source_mask
        hidden = self.model.get_encoder()(source, **masks, return_dict=True).last_hidden_state
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        # One step fills the cache. The graph keeps no more of that step than the outputs need.
        self.model(
            encoder_outputs=BaseModelOutput(hidden),
            decoder_input_ids=hidden.new_zeros((hidden.shape[0], 1), dtype=torch.long),
            cache=cache,
            use_cache=True,
            **masks,
        )
        cross = [x for layer in cache.cross_attention_cache.layers for x in (layer.keys, layer.values)]
        return {"hidden": hidden, "cross": cross}


class Decoder(nn.Module):
    """One step, for a prompt or for one token. It gives the logits at the `kept` positions."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(
        self,
        tokens: Tensor,
        mask: Tensor,
        kept: Tensor,
        cache: DynamicCache,
        positions: Tensor | None = None,
        hidden: Tensor | None = None,
        source_mask: Tensor | None = None,
        cross: list[Tensor] | None = None,
    ) -> dict[str, Any]:
        inputs: dict[str, Any] = {"input_ids": tokens, "attention_mask": mask, "position_ids": positions}
        if cross is None:
            inputs["cache"] = cache
        else:
            inputs = {f"decoder_{name}": value for name, value in inputs.items()}
            inputs["attention_mask"] = source_mask
            inputs["encoder_outputs"] = BaseModelOutput(hidden)
            inputs["cache"] = EncoderDecoderCache(cache, _cache_of(cross))
        inputs = {name: value for name, value in inputs.items() if value is not None}
        return {"logits": self._logits_at(kept, inputs), "cache": cache}

    def _logits_at(self, kept: Tensor, inputs: dict[str, Any]) -> Tensor:
        """Drops the other positions before the projection to the vocabulary, if that is a module of its own."""
        was_cut = False

        def cut(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
            nonlocal was_cut
            was_cut = True
            return args[0].index_select(1, kept)

        head = self.model.get_output_embeddings()
        with ExitStack() as hooks:
            if head is not None:
                hooks.enter_context(head.register_forward_pre_hook(cut))
            logits: Tensor = self.model(**inputs, use_cache=True, return_dict=True).logits
        if was_cut:
            return logits
        return logits.index_select(1, kept)


def _cache_of(cross: list[Tensor]) -> DynamicCache:
    cache = DynamicCache()
    for index, (keys, values) in enumerate(zip(cross[::2], cross[1::2], strict=True)):
        cache.update(keys, values, index)
        # `update` has copied them, which the graph would do for each token.
        cache.layers[index].keys = keys
        cache.layers[index].values = values
    return cache


def convert(model: Any, source: Tensor | None, folder: Path) -> None:
    """Writes the graphs in fp32. `source` is an example of the encoder's input, if the model has an encoder."""
    inputs: dict[str, Any] = {"cache": DynamicCache()}
    axes = {"tokens": (0, 1), "mask": (0, 1), "positions": (0, 1), "kept": (0,), "cache": (0, 2)}
    with torch.no_grad():
        if source is not None:
            encoded, encoded_axes = _convert_encoder(model, source, folder)
            inputs |= encoded
            axes |= encoded_axes
        decoder = Decoder(model)
        decoder(**_step(model, past=0, new=_PAST), **inputs)
    graph = _exported(decoder, _step(model, past=_PAST, new=_NEW) | inputs, axes)
    share_keys_among_beams(graph)
    repeat_heads_fusably(graph)
    save_with_narrow_weights(graph, folder / DECODER)


def _convert_encoder(model: Any, source: Tensor, folder: Path) -> tuple[dict[str, Any], Axes]:
    """Writes the encoder's graph, and returns what the decoder takes from it."""
    axes: Axes
    if source.is_floating_point():  # Whisper's windows and images have one size.
        inputs = {"source": source.new_zeros((_ROWS, *source.shape[1:]))}
        axes = {"source": (0,), "hidden": (0,), "cross": (0,)}
        encoded = {}
    else:
        encoded = {"source_mask": _ones(_SOURCE)}
        inputs = {"source": _ones(_SOURCE)} | encoded
        axes = {"source": (0, 1), "source_mask": (0, 1), "hidden": (0, 1), "cross": (0, 2)}
    encoder = Encoder(model)
    openvino.save_model(_exported(encoder, inputs, axes), folder / ENCODER, compress_to_fp16=False)
    return encoded | encoder(**inputs), axes


def _ones(length: int) -> Tensor:
    return torch.ones((_ROWS, length), dtype=torch.long)


def _step(model: Any, past: int, new: int) -> dict[str, Tensor]:
    inputs = {"tokens": _ones(new), "mask": _ones(past + new), "kept": torch.tensor(_KEPT)}
    if _is_given_positions(model):
        inputs["positions"] = torch.arange(past, past + new).repeat(_ROWS, 1)
    return inputs


def _is_given_positions(model: Any) -> bool:
    """Whether `generate` counts the positions for the model, which it does to skip the padding."""
    if model.config.is_encoder_decoder:
        return bool(model.config.model_type == "whisper")
    return "position_ids" in inspect.signature(model.forward).parameters


def _exported(module: nn.Module, inputs: dict[str, Any], axes: Axes) -> openvino.Model:
    dynamic_shapes: dict[str, Any] = {}
    examples: dict[str, Tensor] = {}
    for name, value in inputs.items():
        dims = dict.fromkeys(axes[name], Dim.DYNAMIC)
        if isinstance(value, DynamicCache):
            dynamic_shapes[name] = [dims] * 2 * len(value.layers)
        elif isinstance(value, list):
            dynamic_shapes[name] = [dims] * len(value)
            examples |= {f"{name}.{index}": x for index, x in enumerate(value)}
        else:
            dynamic_shapes[name] = dims
            examples[name] = value
    graph = OpenVINOExporter().export(module, inputs, OpenVINOConfig(dynamic_shapes=dynamic_shapes)).program
    # The exporter leaves every axis open, and OpenVINO chooses better kernels for those that it knows.
    for port in graph.inputs:
        name = port.any_name
        if name in examples:
            open_axes = axes[name.partition(".")[0]]
            shape = [-1 if axis in open_axes else size for axis, size in enumerate(examples[name].shape)]
            port.node.set_partial_shape(openvino.PartialShape(shape))
    graph.validate_nodes_and_infer_types()
    return graph
