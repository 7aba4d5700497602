"""The static cache of one decoding, and the step that is compiled on it."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer, EncoderDecoderCache, StaticLayer
from transformers.modeling_outputs import BaseModelOutput

from bench_runner.status import NotFast

_CONSTANTS = {"use_cache": True, "return_dict": True, "logits_to_keep": 1}
_SWITCHES = ("output_attentions", "output_hidden_states")
_OF_A_DECODER = {"cache", "input_ids", "attention_mask", "position_ids"}
_OF_AN_ENCODER_DECODER = {"cache", "decoder_input_ids", "decoder_attention_mask", "encoder_outputs", "attention_mask"}


class StepInputs(NamedTuple):
    tensors: dict[str, Tensor]  # by the keywords of `forward`
    filled: Tensor  # how many positions of the cache are taken
    own: list[Tensor]  # each layer's keys and values, in turn
    cross: list[Tensor]  # the same for the encoder's output
    encoded: Tensor | None


class _FullLayer(StaticLayer):  # type: ignore[misc]
    """A static layer on given tensors. It keeps every position, so a sliding window is a matter of the mask alone."""

    def __init__(self, keys: Tensor, values: Tensor, filled: Tensor) -> None:
        super(StaticLayer, self).__init__()  # Its own makes a tensor on the CPU, which no CUDA graph can hold.
        self.max_cache_len = keys.shape[2]
        self.keys = keys
        self.values = values
        self.device = keys.device
        self.cumulative_length = filled.clone()
        self.is_initialized = True

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        return super().update(keys.to(self.keys.dtype), values.to(self.values.dtype))  # They differ under autocast.


def decoding_step(
    module: Any,
    tensors: dict[str, Tensor],
    filled: Tensor,
    own: list[Tensor],
    cross: list[Tensor],
    encoded: Tensor | None,
) -> tuple[Tensor, bool]:
    """Writes one position of `own`. Returns its logits, and whether compiled code computed them."""
    inputs: dict[str, Any] = {**tensors, "cache": _cache_on(own, filled)}
    if encoded is not None:
        inputs["cache"] = EncoderDecoderCache(inputs["cache"], _filled_cache_on(cross))
        inputs["encoder_outputs"] = BaseModelOutput(last_hidden_state=encoded)
    return module.forward(**inputs, use_cache=True, return_dict=True).logits, torch.compiler.is_compiling()


def _cache_on(tensors: list[Tensor], filled: Tensor) -> Cache:
    return Cache(layers=[_FullLayer(tensors[i], tensors[i + 1], filled) for i in range(0, len(tensors), 2)])


def _filled_cache_on(tensors: list[Tensor]) -> Cache:
    layers = [DynamicLayer() for _ in tensors[::2]]
    for index, layer in enumerate(layers):
        layer.keys = tensors[2 * index]
        layer.values = tensors[2 * index + 1]
        layer.is_initialized = True
    return Cache(layers=layers)


def takes_step(module: Any, inputs: Mapping[str, Any]) -> bool:
    """Whether `decoding_step` computes just what `forward` would from these inputs."""
    given = {name for name, value in inputs.items() if value is not None}
    given -= {name for name in _SWITCHES if not inputs.get(name)}
    given -= {name for name, value in _CONSTANTS.items() if inputs.get(name) is value}
    if any(x.dim() != 2 for name in given if isinstance(x := inputs[name], Tensor)):
        return False
    if any(type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) for layer in _own_layers(inputs["cache"])):
        return False
    if not module.config.is_encoder_decoder:
        return given <= _OF_A_DECODER and inputs["input_ids"].shape[1] == 1
    if "attention_mask" in given and module.main_input_name != "input_ids" and module.config.model_type != "whisper":
        return False  # Whisper's decoder does not read the mask of the recording.
    return (
        given <= _OF_AN_ENCODER_DECODER
        and inputs["decoder_input_ids"].shape[1] == 1
        and list(inputs["encoder_outputs"]) == ["last_hidden_state"]
    )


def _own_layers(cache: Any) -> list[Any]:
    return list(getattr(cache, "self_attention_cache", cache).layers)


def _tensors_of(layers: Sequence[Any]) -> list[Tensor]:
    """A cache may have more layers than the decoder, which stay empty."""
    return [x for layer in layers if layer.is_initialized for x in (layer.keys, layer.values)]


class Buffers:
    """Gives each decoding tensors of its own, so that calls may overlap."""

    def cache_length(self, positions: int) -> int:
        """Attention reads the whole cache, so it grows in small steps."""
        return 32 * math.ceil(positions / 32)

    def source_length(self, tokens: int) -> int:
        return max(tokens, 2)  # An axis of 1 needs a graph of its own.

    def lent(self) -> AbstractContextManager[None]:
        return nullcontext()

    def zeros(self, name: Hashable, like: Tensor, shape: Sequence[int]) -> Tensor:
        return torch.zeros(shape, dtype=like.dtype, device=like.device)

    def holding(self, name: Hashable, x: Tensor, shape: Sequence[int]) -> Tensor:
        """Returns `x` with zeros after it, for a step that only reads it."""
        if x.shape == tuple(shape) and x.is_contiguous() and not x.is_inference():
            return x.detach().view(shape).detach()  # The view gives axes of 1 their usual strides.
        return _filled_with(self.zeros(name, x, shape), x)


class KeptBuffers(Buffers):
    """Keeps each tensor at one address, and has few lengths: a CUDA graph is recorded for each address and shape."""

    def __init__(self) -> None:
        self._memory: dict[Hashable, Tensor] = {}
        self._is_lent = False

    def cache_length(self, positions: int) -> int:
        return max(256, 1 << (positions - 1).bit_length())

    def source_length(self, tokens: int) -> int:
        return max(64, 1 << (tokens - 1).bit_length())

    @contextmanager
    def lent(self) -> Iterator[None]:
        if self._is_lent:
            raise NotFast("The call comes from within another, which holds the static cache")
        self._is_lent = True
        try:
            yield
        finally:
            self._is_lent = False

    def zeros(self, name: Hashable, like: Tensor, shape: Sequence[int]) -> Tensor:
        size = math.prod(shape)
        key = (name, like.dtype)
        if key not in self._memory or len(self._memory[key]) < size:
            self._memory[key] = super().zeros(name, like, [size])
        x = self._memory[key][:size].view(shape).detach().zero_()
        torch._dynamo.mark_static_address(x, guard=False)
        return x

    def holding(self, name: Hashable, x: Tensor, shape: Sequence[int]) -> Tensor:
        return _filled_with(self.zeros(name, x, shape), x)


def _filled_with(target: Tensor, x: Tensor) -> Tensor:
    """Copies `x` to the start of each axis. A single row goes to all rows."""
    target[(slice(None), *map(slice, x.shape[1:]))] = x
    return target


class StaticState:
    """What the steps of one decoding read and write. It starts from the dynamic cache that the prompt has filled."""

    def __init__(self, module: Any, inputs: Mapping[str, Any], buffers: Buffers, least_rows: int) -> None:
        """A single row is repeated to `least_rows`."""
        self._buffers = buffers
        self._prefix = "decoder_" if module.config.is_encoder_decoder else ""
        tokens = inputs[f"{self._prefix}input_ids"]
        self.real_rows = len(tokens)
        self.rows = max(self.real_rows, least_rows)
        self._prompt = self._length = int(inputs["cache"].get_seq_length())
        self._filled = buffers.zeros("filled", tokens.long(), ())
        self._changing = [name for name in (f"{self._prefix}input_ids", "position_ids") if inputs.get(name) is not None]
        self._tensors = {
            name: self._marked(buffers.zeros(name, self._filled, (self.rows, 1))) for name in self._changing
        }
        self._allocate(_tensors_of(_own_layers(inputs["cache"])), inputs)
        self._cross: list[Tensor] = []
        self._encoded: Tensor | None = None
        if module.config.is_encoder_decoder:
            self._hold_source(inputs, is_text=module.main_input_name == "input_ids")

    def next_inputs(self, inputs: Mapping[str, Any]) -> StepInputs:
        """Returns the step's inputs for those that `generate` has for `forward`, and counts the position as taken."""
        if self._length == self._own[0].shape[2]:
            self._allocate([x.clone() for x in self._own], inputs)  # The longer ones may lie at the same address.
        for name in self._changing:
            self._tensors[name].copy_(inputs[name])
        self._filled.fill_(self._length)
        self._length += 1
        return StepInputs(self._tensors, self._filled, self._own, self._cross, self._encoded)

    def reorder(self, beams: Tensor) -> None:
        """Has each row go on from the row that `beams` names. An input's beams share its prompt and its source."""
        for x in self._own:
            generated = x[:, :, self._prompt : self._length]
            generated.copy_(generated.index_select(0, beams))

    def append_to(self, cache: Any) -> None:
        """Adds the generated positions to the dynamic cache, which `generate` returns."""
        generated = [x[: self.real_rows, :, self._prompt : self._length] for x in self._own]
        for layer, keys, values in zip(_own_layers(cache), generated[::2], generated[1::2], strict=False):
            layer.update(keys, values)

    def _allocate(self, past: Sequence[Tensor], inputs: Mapping[str, Any]) -> None:
        """Makes a cache with room for another position. A sliding layer's `past` has only the latest positions."""
        length = self._buffers.cache_length(self._length + 1)
        self._own = []
        for index, x in enumerate(past):
            static = self._buffers.zeros(("own", index), x, (self.rows, x.shape[1], length, x.shape[3]))
            static[:, :, self._length - x.shape[2] : self._length] = x
            self._own.append(self._marked(static, 2))
        # The causal mask hides the positions that are still empty.
        name = f"{self._prefix}attention_mask"
        mask = self._buffers.zeros(name, self._filled, (self.rows, length)).fill_(1)
        if inputs.get(name) is not None:
            _filled_with(mask, inputs[name])
        self._tensors[name] = self._marked(mask, 1)

    def _hold_source(self, inputs: Mapping[str, Any], is_text: bool) -> None:
        """Only a text's length varies, and only a text has a mask that hides its padding."""
        encoded = inputs["encoder_outputs"][0]
        length = encoded.shape[1]
        if is_text:
            mask = inputs.get("attention_mask")
            if mask is None:
                mask = self._filled.new_ones(encoded.shape[:2])
            length = self._buffers.source_length(length)
            self._tensors["attention_mask"] = self._marked(self._held("source mask", mask.long(), 1, length), 1)
        self._encoded = self._marked(self._held("encoded", encoded, 1, length), 1 if is_text else None)
        for index, x in enumerate(_tensors_of(inputs["cache"].cross_attention_cache.layers)):
            self._cross.append(self._marked(self._held(("cross", index), x, 2, length), 2 if is_text else None))

    def _held(self, name: Hashable, x: Tensor, axis: int, length: int) -> Tensor:
        shape = [self.rows, *x.shape[1:]]
        shape[axis] = length
        return self._buffers.holding(name, x, shape)

    def _marked(self, x: Tensor, length_axis: int | None = None) -> Tensor:
        """Makes the rows and the length dynamic axes of the step."""
        if self.rows > 1:
            torch._dynamo.maybe_mark_dynamic(x, 0)
        if length_axis:
            torch._dynamo.maybe_mark_dynamic(x, length_axis)
        return x
