"""Folders of narrow transformers models, as `save_pretrained` writes them."""

import pytest
import torch

from tests.harness import write

_BERT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
_BART = {"d_model": 16, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "encoder_layers": 1, "decoder_layers": 1}
_BART |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
_TOKENS = {"vocab_size": 64, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_SIZES = {
    "Bert": _BERT | _TOKENS | {"max_position_embeddings": 32},
    "GPT2": _TOKENS | {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 32},
    "T5": _TOKENS
    | {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0},
    "Whisper": _BART | _TOKENS | {"decoder_start_token_id": 1, "begin_suppress_tokens": None},
    "Wav2Vec2": _BERT | _TOKENS | {"conv_dim": [8] * 7, "num_conv_pos_embedding_groups": 2},
    "ViT": _BERT | {"image_size": 16, "patch_size": 8},
    "Yolos": _BERT | {"image_size": [16, 16], "patch_size": 8, "num_detection_tokens": 10},
    "TimeSeriesTransformer": _BART | {"prediction_length": 2},
}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "cafe", "is", "open", "closed"]


def saved(name, **options):
    """Returns the overrides that measure it."""
    transformers = pytest.importorskip("transformers")
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    if name == "VisionEncoderDecoderModel":
        parts = transformers.ViTConfig(**_SIZES["ViT"]), transformers.GPT2Config(**_SIZES["GPT2"])
        config = kind.config_class.from_encoder_decoder_configs(*parts, decoder_start_token_id=1, pad_token_id=0)
    else:
        config = kind.config_class(**_SIZES[kind.config_class.__name__.removesuffix("Config")] | options)
    kind(config).save_pretrained(name)
    if name.startswith("Bert"):
        write(f"{name}/vocab.txt", "\n".join(WORDS))
    if name == "VisionEncoderDecoderModel":
        transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(name)
    return ["model=hf", f"model.name={name}"]
