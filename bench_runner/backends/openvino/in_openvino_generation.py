"""Runs transformers' own `generate` on a stand-in whose encoder and `forward` are OpenVINO's."""

import ctypes
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, wraps
from pathlib import Path
from typing import Any

import numpy
import openvino
import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutput

from bench_runner.portable import weights_file
from bench_runner.portable.generation import Engine, stand_in
from bench_runner.portable.pool import Pool

from .in_openvino import compile_graph, read_graph
from .in_openvino_options import check_call, input_name

ENCODER = "encoder.xml"
DECODER = "decoder.xml"
SHARES_KEYS = "shares_keys"  # in the decoder's runtime info, if an input's beams read one copy of the encoder's keys
_MOST_CALLS = 64  # at one time. Each keeps a cache, and all share the weights.

Arrays = dict[str, numpy.ndarray]


class OpenVinoEngine(Engine):
    """A model's compiled graphs. The decoder keeps its cache of keys and values as the state of a request."""

    def __init__(self, folder: Path, has_encoder: bool, floats: str, dynamic_group: int) -> None:
        threads = torch.get_num_threads()
        decoder = read_graph(weights_file.graph(folder / DECODER))
        self.shares_keys = decoder.has_rt_info(SHARES_KEYS)
        self.decoder = compile_graph(decoder, threads, floats, dynamic_group)
        self.encoder = None
        self._source_shape = None
        if has_encoder:
            encoder = read_graph(weights_file.graph(folder / ENCODER))
            self.encoder = compile_graph(encoder, threads, floats, dynamic_group)
            item = list(encoder.input("source").partial_shape)[1:]
            self._source_shape = [size.get_length() for size in item if size.is_static]
        self._sessions = Pool(lambda: Session(self), most=_MOST_CALLS, ready=[])

    def generate(self, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        check_call(model, args, kwargs, self._source_shape)
        return super().generate(model, args, kwargs)

    @contextmanager
    def running(self, model: Any) -> Iterator[Any]:
        with self._sessions.lent() as session, _torch_on_one_thread():
            try:
                yield session.stand_in_for(model)
            finally:
                session.forget_source()


@cache
def _set_openmp_threads() -> Callable[[int], object]:
    return getattr(ctypes.CDLL(torch._C.__file__), "omp_set_num_threads", torch.set_num_threads)


@contextmanager
def _torch_on_one_thread() -> Iterator[None]:
    """Keeps torch's idle threads from spinning on OpenVINO's cores after each token is chosen.

    OpenMP's setting holds for the calling thread alone. `torch.set_num_threads` would reach the program's new threads.
    """
    threads = torch.get_num_threads()
    _set_openmp_threads()(1)
    try:
        yield
    finally:
        _set_openmp_threads()(threads)


class Encoded:
    """What the encoder gave for one batch."""

    def __init__(self, encoder: openvino.CompiledModel, inputs: Arrays) -> None:
        self.inputs = inputs
        self._request = encoder.create_infer_request()  # which owns the outputs' memory
        taken = {port.any_name: inputs[port.any_name] for port in encoder.inputs}
        outputs = self._request.infer(taken, share_inputs=True, share_outputs=True)
        self.arrays = inputs | {port.any_name: outputs[port] for port in encoder.outputs}

    def is_for(self, inputs: Arrays) -> bool:
        return all(numpy.array_equal(x, self.inputs[name]) for name, x in inputs.items())


class Decoding:
    """One batch of sequences, whose keys and values lie in a request of the decoder."""

    def __init__(self, engine: OpenVinoEngine) -> None:
        self._request = engine.decoder.create_infer_request()
        self._ports = {port.any_name: port for port in engine.decoder.inputs}
        self._shares_keys = engine.shares_keys
        self._fed: Arrays = {}  # The request reads their memory, and does not keep them alive.
        self._length = 0
        self._order = numpy.arange(0, dtype=numpy.int32)

    def restart(self) -> None:
        self._length = 0

    def drop_inputs(self) -> None:
        """Frees the encoder's keys. The next sequence feeds all inputs anew."""
        self._fed.clear()

    def reorder(self, _: None, beams: Tensor) -> None:
        """Has each row go on from the row that `beams` names. The runtime does so within the next step."""
        self._order = beams.numpy().astype(numpy.int32)

    def step(
        self, tokens: Tensor, mask: Tensor | None, positions: Tensor | None, encoded: Encoded | None, kept: int
    ) -> Tensor:
        """Appends the tokens, and returns the logits at the last `kept` of them."""
        rows, new = tokens.shape
        past = self._length
        if not past:
            self._begin(rows, encoded)
        if mask is None:
            self._feed("mask", numpy.ones((rows, past + new), numpy.int64))
        else:
            self._feed("mask", _whole_numbers(mask))
        if positions is None:
            self._feed("positions", numpy.arange(past, past + new)[None].repeat(rows, 0))
        else:
            self._feed("positions", _whole_numbers(positions))
        self._feed("tokens", _whole_numbers(tokens))
        self._feed("kept", numpy.arange(new - kept, new))
        self._feed("beam_idx", self._order)
        logits = self._request.infer(share_outputs=True)[0]
        self._length += new
        self._order = numpy.arange(rows, dtype=numpy.int32)
        return torch.from_numpy(logits.copy())

    def _begin(self, rows: int, encoded: Encoded | None) -> None:
        self._request.reset_state()
        self._order = numpy.arange(rows, dtype=numpy.int32)
        if encoded is None:
            return
        for name in encoded.arrays.keys() & self._ports.keys():
            x = encoded.arrays[name]
            if len(x) != rows and not (self._shares_keys and name.startswith("cross.")):
                x = x.repeat(rows // len(x), 0)
            self._feed(name, x)

    def _feed(self, name: str, x: numpy.ndarray) -> None:
        if name in self._ports:  # A graph has no input that it would not read.
            self._fed[name] = x
            self._request.set_tensor(self._ports[name], openvino.Tensor(x, shared_memory=True))


def _whole_numbers(x: Tensor) -> numpy.ndarray:
    return numpy.array(x.numpy(), numpy.int64, order="C")


class Session:
    """Serves one call of `generate` at a time."""

    def __init__(self, engine: OpenVinoEngine) -> None:
        self._encoder = engine.encoder
        self._sequences = Decoding(engine)
        self._single_step = Decoding(engine)  # Whisper looks for silence while its sequences are under way.
        self._encoded: Encoded | None = None

    def stand_in_for(self, model: Any) -> Any:
        @wraps(type(model).forward)  # `generate` reads the signature.
        def forward(**inputs: Any) -> CausalLMOutput:
            return CausalLMOutput(logits=self._logits(model, inputs))

        running = stand_in(model)
        vars(running).pop("hf_device_map", None)
        vars(running).update(
            forward=forward,
            get_encoder=lambda: EncoderStandIn(self, input_name(model)),
            _prepare_cache_for_generation=self._begin_sequences,
            _reorder_cache=self._sequences.reorder,
        )
        return running

    def forget_source(self) -> None:
        self._encoded = None
        self._sequences.drop_inputs()
        self._single_step.drop_inputs()

    def encode(self, source: Tensor, mask: Tensor | None) -> Encoded:
        """Runs the encoder, unless it has just seen this input. Whisper would run it again to detect the language."""
        if source.is_floating_point():
            inputs = {"source": numpy.array(source.detach().float().numpy(), order="C")}
        else:
            mask = torch.ones_like(source) if mask is None else mask
            inputs = {"source": _whole_numbers(source), "source_mask": _whole_numbers(mask)}
        if self._encoded is None or not self._encoded.is_for(inputs):
            self._encoded = Encoded(self._encoder, inputs)
        return self._encoded

    def _begin_sequences(self, _: Any, model_kwargs: dict[str, Any], *sizes: Any) -> None:
        model_kwargs["cache"] = None  # Beam search reorders only if the key is there.
        self._sequences.restart()

    def _logits(self, model: Any, inputs: Mapping[str, Any]) -> Tensor:
        prefix = ""
        encoded = None
        if self._encoder is not None:
            prefix = "decoder_"
            if inputs.get("encoder_outputs") is None:
                encoded = self.encode(inputs[input_name(model)], inputs.get("attention_mask"))
            else:
                encoded = inputs["encoder_outputs"]["encoded"]
        tokens = inputs[f"{prefix}input_ids"]
        mask = inputs.get(f"{prefix}attention_mask")
        positions = inputs.get(f"{prefix}position_ids")
        if inputs.get("use_cache"):
            return self._sequences.step(tokens, mask, positions, encoded, kept=1)
        self._single_step.restart()
        return self._single_step.step(tokens, mask, positions, encoded, inputs.get("logits_to_keep", tokens.shape[1]))


class EncoderStandIn:
    """What `generate` takes for the encoder. Its output holds no tensor, so none is repeated for the beams."""

    def __init__(self, session: Session, name: str) -> None:
        self._session = session
        self._name = name

    def forward(self, **kwargs: Any) -> BaseModelOutput:
        output = BaseModelOutput()
        output["encoded"] = self._session.encode(kwargs[self._name], kwargs.get("attention_mask"))
        return output

    __call__ = forward
