"""A script that generates in many ways, each with a model of another class. It runs beside the models' folders."""

import threading

import torch
import transformers

PROMPTS = [[5, 6, 7], [8, 9, 10, 11], [6, 6, 12, 13, 14], [20, 21], [9, 8, 7, 6, 5, 4], [30, 31, 32]]


class Growing(transformers.GPT2LMHeadModel):
    pass


class Streaming(transformers.GPT2LMHeadModel):
    pass


class Counted(transformers.GPT2LMHeadModel):
    pass


class Drifting(transformers.GPT2LMHeadModel):
    pass


class After(transformers.StoppingCriteria):
    def __init__(self, length):
        self.length = length

    def __call__(self, tokens, scores):
        return torch.full((len(tokens),), tokens.shape[1] >= self.length)


class Counter(transformers.StoppingCriteria):
    steps = 0

    def __call__(self, tokens, scores):
        self.steps += 1
        return torch.full((len(tokens),), self.steps >= 3)


def only_allowed(item, tokens):
    return [allowed]


pipe = transformers.pipeline("text-generation", "gpt2")
for text in ("w5 w6", "w7 w8 w9", "w10"):
    pipe(text, max_new_tokens=6, stop_sequence="w40")

growing = Growing.from_pretrained("gpt2")
growing.generation_config.repetition_penalty = 1.5
for prompt in PROMPTS:
    config = transformers.GenerationConfig(max_length=2 * len(prompt), min_length=2 * len(prompt))
    growing.generate(torch.tensor([prompt]), generation_config=config)

streaming = Streaming.from_pretrained("gpt2", dtype=torch.bfloat16)
for prompt in PROMPTS:
    streamer = transformers.TextIteratorStreamer(pipe.tokenizer)
    options = {"streamer": streamer, "min_new_tokens": 9, "max_new_tokens": 9}
    options["stopping_criteria"] = transformers.StoppingCriteriaList([After(len(prompt) + 2)])
    thread = threading.Thread(target=streaming.generate, args=[torch.tensor([prompt])], kwargs=options)
    thread.start()
    assert "".join(streamer)
    thread.join()

Counted.from_pretrained("gpt2").generate(torch.tensor(PROMPTS[:1]), stopping_criteria=[Counter()], max_new_tokens=9)

drifting = Drifting.from_pretrained("gpt2")
for allowed in (10, 11):  # noqa: B007
    drifting.generate(torch.tensor(PROMPTS[:1]), prefix_allowed_tokens_fn=only_allowed, max_new_tokens=4)

whisper = transformers.WhisperForConditionalGeneration.from_pretrained("whisper")
for inputs, language in zip(torch.load("recordings.pt"), ("en", "de"), strict=True):
    whisper.generate(**inputs, language=language, return_timestamps=True, return_segments=True)
