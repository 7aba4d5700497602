"""Which models that generate OpenVINO takes, as far as that shows before converting one."""

from importlib.metadata import version
from typing import Any

from packaging.version import Version

from bench_runner.status import Unsupported

_LEAST_RELEASES = {"transformers": "5.27", "torch": "2.11"}  # for transformers' exporter
_ENCODER_INPUTS = ("input_ids", "pixel_values")
_GROWING_ROPE = ("dynamic", "longrope")


def check_releases() -> None:
    for package, least in _LEAST_RELEASES.items():
        if Version(version(package)).release < Version(least).release:
            raise Unsupported(
                f"Generating in OpenVINO needs {package} {least} or later, and this is {version(package)}. "
                "Upgrade it, or use optimize=ctranslate2."
            )


def check_architecture(model: Any) -> None:
    """Raises Unsupported for a model that is no transformer with a plain cache of keys and values."""
    reason = _obstacle(model)
    if reason:
        raise Unsupported(f"OpenVINO cannot generate with {type(model).__name__}: {reason}. Use optimize=compile.")


def _obstacle(model: Any) -> str | None:
    from transformers import DynamicCache, GenerationMixin
    from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

    from bench_runner.backends.openvino.in_openvino_options import input_name

    config = model.config.get_text_config(decoder=True)
    is_whisper = model.config.model_type == "whisper" and model.config.is_encoder_decoder
    if type(model).generate is not GenerationMixin.generate and not is_whisper:
        return "it has a generate method of its own"
    if not model._supports_default_dynamic_cache():
        return "it keeps another state than keys and values"
    if any(
        type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) for layer in DynamicCache(config=config).layers
    ):
        return "some of its layers keep another state than keys and values"
    if any(kind in _GROWING_ROPE for kind in _rope_types(config)):
        return "its rotary embedding changes with the text's length"
    if getattr(model, "hf_quantizer", None):
        return "it is quantized already"
    taken = _ENCODER_INPUTS if model.config.is_encoder_decoder else ("input_ids",)
    if input_name(model) not in taken and not is_whisper:
        return f"it takes {input_name(model)}, and only tokens, images and Whisper's features are converted"
    return None


def _rope_types(config: Any) -> list[str | None]:
    """Returns the model's kind of rotary embedding, or that of each kind of layer."""
    parameters = getattr(config, "rope_parameters", None) or {}
    return [entry.get("rope_type") for entry in (parameters, *parameters.values()) if isinstance(entry, dict)]
