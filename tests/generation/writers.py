"""Tiny models that write words, with prompts for them."""

import random

import pytest
import torch

from tests.harness import write
from tests.hub.tiny import saved

VOCABULARY = ["<pad>", "<s>", "</s>", "<unk>", *(f"w{number}" for number in range(4, 64))]
CHAT = "{% for message in messages %}w60 {{ message['content'] }} {% endfor %}w61"


def writer(name="GPT2LMHeadModel", chat_template=None, generation=None, **options):
    """Returns the overrides of a model with a tokenizer. Its large weights make it write many different words."""
    transformers = pytest.importorskip("transformers")
    import tokenizers

    if name.startswith("GPT2"):
        options = {"initializer_range": 0.5, "n_positions": 96} | options
    overrides = saved(name, **options)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(zip(VOCABULARY, range(64), strict=True)), "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)
    tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(name)
    if generation:
        config = transformers.GenerationConfig.from_pretrained(name)
        config.update(_from_model_config=False, **generation)
        config.save_pretrained(name)
    return overrides


def prompts(count, seed=0):
    chance = random.Random(seed)
    return [" ".join(chance.choices(VOCABULARY[4:60], k=chance.randint(2, 9))) for _ in range(count)]


def prompt_file(count=12, name="prompts.txt"):
    write(name, "\n".join(prompts(count)))
    return f"verify.input={name}"


def own_texts(lines, name="GPT2LMHeadModel", **options):
    """Returns what transformers itself writes after each line, as tokens."""
    import transformers

    model = getattr(transformers, name).from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = []
    for line in lines:
        inputs = tokenizer(line, return_tensors="pt")
        with torch.no_grad():
            tokens = model.generate(inputs["input_ids"], attention_mask=inputs["attention_mask"], **options)[0].tolist()
        start = 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
        texts.append([VOCABULARY[token] for token in tokens[start:] if token != 2])
    return texts
