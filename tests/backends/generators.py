"""Narrow models of transformers with random weights, whose texts vary with the input and sometimes end."""

import pytest
import torch

VOCABULARY = 64
START, LANGUAGES, TRANSLATE, TRANSCRIBE, PREVIOUS, NO_TIMESTAMPS = 31, (32, 33, 34), 35, 36, 38, 40
END = 30

_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DECODER = _TOKENS | {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_DECODER |= {"max_position_embeddings": 64}
_LLAMA = _DECODER | {"intermediate_size": 48, "num_key_value_heads": 2}
_BART = _TOKENS | {"d_model": 32, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "encoder_layers": 2}
_BART |= {"decoder_layers": 2, "encoder_attention_heads": 4, "decoder_attention_heads": 4}
_TRANSLATOR = _BART | {"max_position_embeddings": 64, "decoder_start_token_id": 2, "forced_eos_token_id": None}
_T5 = _TOKENS | {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
_WHISPER = _BART | {"num_mel_bins": 8, "max_source_positions": 20, "max_target_positions": 64}
_WHISPER |= {"decoder_start_token_id": START, "begin_suppress_tokens": None}
_WHISPER |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), END)

SIZES = {
    "GPT2LMHeadModel": _DECODER | {"layer_norm_epsilon": 1e-2},
    "LlamaForCausalLM": _LLAMA,
    "MistralForCausalLM": _LLAMA | {"sliding_window": 40},
    "Qwen2ForCausalLM": _LLAMA,
    "Qwen3ForCausalLM": _LLAMA | {"head_dim": 16},
    "Gemma2ForCausalLM": _LLAMA | {"head_dim": 8, "query_pre_attn_scalar": 8},
    "GemmaForCausalLM": _LLAMA | {"head_dim": 8},
    "Gemma3ForCausalLM": _LLAMA | {"head_dim": 8, "query_pre_attn_scalar": 8},
    "Phi3ForCausalLM": _LLAMA,
    "FalconForCausalLM": _DECODER,
    "GPTJForCausalLM": _DECODER | {"rotary_dim": 4},
    "CodeGenForCausalLM": _DECODER | {"rotary_dim": 4},
    "GPTBigCodeForCausalLM": _DECODER,
    "OPTForCausalLM": _DECODER | {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "GPTNeoXForCausalLM": _DECODER | {"intermediate_size": 48},
    "BloomForCausalLM": _DECODER,
    "T5ForConditionalGeneration": _T5,
    "MT5ForConditionalGeneration": _T5,
    "UMT5ForConditionalGeneration": _T5,
    "BartForConditionalGeneration": _TRANSLATOR,
    "MBartForConditionalGeneration": _TRANSLATOR,
    "MarianMTModel": _TRANSLATOR | {"decoder_start_token_id": 0, "scale_embedding": True},
    "PegasusForConditionalGeneration": _TRANSLATOR,
    "M2M100ForConditionalGeneration": _TRANSLATOR | {"pad_token_id": 1},
    "WhisperForConditionalGeneration": _WHISPER,
}


def random_model(name, **options):
    """Its norms and biases are random too, so that a conversion which loses one shows."""
    transformers = pytest.importorskip("transformers")
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    model = kind(kind.config_class(**SIZES.get(name, _DECODER) | options)).eval()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.dim() > 1:
                weight.normal_(std=0.25)
            else:
                weight.add_(torch.randn_like(weight), alpha=0.1)
    return model


def multilingual_whisper():
    """Its special tokens lie in Whisper's order, and its window has 40 frames."""
    model = random_model("WhisperForConditionalGeneration")
    config = model.generation_config
    config._from_model_config = False
    config.is_multilingual = True
    config.lang_to_id = dict(zip(("<|en|>", "<|de|>", "<|fr|>"), LANGUAGES, strict=True))
    config.task_to_id = {"translate": TRANSLATE, "transcribe": TRANSCRIBE}
    config.prev_sot_token_id = PREVIOUS
    config.no_timestamps_token_id = NO_TIMESTAMPS
    config.max_initial_timestamp_index = 5
    config.suppress_tokens = [3, 4, *range(START, NO_TIMESTAMPS)]
    config.begin_suppress_tokens = [5, END]
    config.max_length = 24
    return model


def prompts(*lengths, side="left", seed=0):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(3, VOCABULARY, (len(lengths), max(lengths)), generator=generator)
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    if side == "left":
        mask = mask.flip(1)
    return {"input_ids": ids * mask, "attention_mask": mask}


def recordings(*frames, seed=0):
    generator = torch.Generator().manual_seed(seed)
    mask = (torch.arange(max(frames)) < torch.tensor(frames)[:, None]).long()
    features = 2 * torch.randn(len(frames), 8, max(frames), generator=generator)
    return {"input_features": features * mask[:, None], "attention_mask": mask}


def inputs_for(model, *lengths, seed=0):
    if model.config.model_type == "whisper":
        return recordings(*[40] * len(lengths), seed=seed)
    return prompts(*lengths, side="right" if model.config.is_encoder_decoder else "left", seed=seed)
