"""Decides whether OpenVINO's engine takes a call of `generate`.

transformers' own loop chooses the tokens, so the engine honours each option that needs only the logits.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from torch import Tensor
from transformers import GenerationConfig

from bench_runner.status import NotFast

_OPTIONS = """
    generation_config logits_processor stopping_criteria prefix_allowed_tokens_fn streamer tokenizer
    max_length max_new_tokens min_length min_new_tokens max_time stop_strings
    num_beams early_stopping length_penalty num_return_sequences
    do_sample temperature top_k top_p min_p top_h typical_p epsilon_cutoff eta_cutoff watermarking_config
    repetition_penalty encoder_repetition_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size
    bad_words_ids sequence_bias suppress_tokens begin_suppress_tokens forced_bos_token_id forced_eos_token_id
    exponential_decay_length_penalty renormalize_logits remove_invalid_values
    pad_token_id bos_token_id eos_token_id decoder_start_token_id
    output_scores output_logits return_dict_in_generate
    use_cache max_cache_len disable_compile compile_config _from_model_config _commit_hash transformers_version
"""
_WHISPER_OPTIONS = """
    language task is_multilingual forced_decoder_ids prompt_ids prompt_condition_type condition_on_prev_tokens
    compression_ratio_threshold logprob_threshold no_speech_threshold force_unique_generate_call monitor_progress
    return_timestamps return_segments max_initial_timestamp_index num_segment_frames
    time_precision time_precision_features
"""
_HONOURED = frozenset(_OPTIONS.split())
_HONOURED_FOR_WHISPER = _HONOURED.union(_WHISPER_OPTIONS.split())
_PLAIN_CACHES = ("dynamic", "static", "hybrid", "sliding_window")  # They differ only in where the keys lie.
_DEFAULTS = GenerationConfig._get_default_generation_params() | {"guidance_scale": 1}


def check_call(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any], source_shape: Sequence[int] | None) -> None:
    """Raises NotFast unless the engine gives what the model would. `source_shape` is that of an encoder's one item."""
    if model.training:
        raise NotFast("the model is in training mode")
    if len(args) > 1:
        raise NotFast("options are passed by position")
    options = _options_of(model, kwargs)
    inputs = [x for x in (*args, options.pop("inputs", None), options.pop(input_name(model), None)) if x is not None]
    if len(inputs) != 1 or not isinstance(inputs[0], Tensor) or not inputs[0].numel():
        raise NotFast(f"the call has no {input_name(model)}")
    main = inputs[0]
    mask = options.pop("attention_mask", None)
    if model.config.model_type == "whisper":  # It keeps within its own windows and lengths.
        _check_options(options, _HONOURED_FOR_WHISPER)
        _check_tokens(options.get("prompt_ids"), model.config)
        _check_shape(main.shape[1:-1], (source_shape or ())[:-1])
        return
    decoder = model.config.get_text_config(decoder=True)
    prompt = main
    if model.config.is_encoder_decoder:
        _check_source(model, main, source_shape)
        prompt = options.pop("decoder_input_ids", None)
    if mask is not None:
        _check_shape(mask.shape, main.shape)
    _check_options(options, _HONOURED)
    _check_tokens(prompt, decoder)
    _check_length(_most_tokens(model, prompt, options) - 1, decoder)  # The last token is fed to no step.


def input_name(model: Any) -> str:
    """Returns the keyword of the prompt, or of the encoder's input."""
    name: str = getattr(model, "encoder", model).main_input_name
    return name


@cache
def _standard_options() -> frozenset[str]:
    return frozenset(vars(GenerationConfig()))


def _options_of(model: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options that are set. A config's entries of its own, such as Whisper's languages, are only data."""
    options: dict[str, Any] = {}
    for config in (model.generation_config, kwargs.get("generation_config")):
        if config is not None:
            standard = vars(config).keys() & _standard_options()
            options |= {name: getattr(config, name) for name in standard if getattr(config, name) is not None}
    return {name: value for name, value in (options | dict(kwargs)).items() if value is not None}


def _check_options(options: Mapping[str, Any], honoured: frozenset[str]) -> None:
    for name in sorted(options.keys() - honoured):
        value = options[name]
        is_off = value is False or (isinstance(value, int | float | str) and value == _DEFAULTS.get(name))
        if not is_off and not (name == "cache_implementation" and value in _PLAIN_CACHES):
            raise NotFast(f"OpenVINO does not take {name}")


def _check_source(model: Any, source: Tensor, shape: Sequence[int] | None) -> None:
    if shape:
        _check_shape(source.shape[1:], shape)
        return
    encoder = model.get_encoder().config
    _check_tokens(source, encoder)
    _check_length(source.shape[-1], encoder)


def _check_shape(shape: Sequence[int], expected: Sequence[int]) -> None:
    if tuple(shape) != tuple(expected):
        raise NotFast("an input has another shape than OpenVINO's graph takes")


# Where PyTorch raises for a token or a position that has no embedding, OpenVINO would go on with zeros.
def _check_tokens(tokens: Tensor | None, config: Any) -> None:
    if tokens is None:
        return
    if tokens.is_floating_point() or not tokens.numel() or tokens.min() < 0 or tokens.max() >= config.vocab_size:
        raise NotFast("a token lies outside the vocabulary")


def _check_length(length: int, config: Any) -> None:
    positions = positions_of(config)
    if positions and length > positions:
        raise NotFast(f"the call may need more than the model's {positions:,} positions")


def positions_of(config: Any) -> int | None:
    """Returns how many tokens a model has positions for, if it has a limit."""
    return getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)


def _most_tokens(model: Any, prompt: Tensor | None, options: Mapping[str, Any]) -> int:
    """Returns the length at which decoding stops at the latest."""
    length = int(model.config.is_encoder_decoder)  # the start token
    if prompt is not None:
        length += prompt.shape[-1]
    if "max_new_tokens" in options:
        return length + int(options["max_new_tokens"])
    return int(options.get("max_length", length + _DEFAULTS["max_length"]))
