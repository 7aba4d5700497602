"""`generate` as a user calls it. Usage: bare_generate.py NAME CLASS PROMPT_TOKENS NEW_TOKENS"""

import statistics
import sys
import time

import torch
import transformers

name, kind, prompt, count = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
answers, sys.stdout = sys.stdout, sys.stderr
torch.set_num_threads(1)
model = getattr(transformers, kind).from_pretrained(name)
if model.main_input_name == "input_features":
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    inputs = extractor(0.1 * torch.randn(30 * 16_000).numpy(), sampling_rate=16_000, return_tensors="pt")
else:
    inputs = {"input_ids": torch.randint(1000, 20_000, (1, prompt)), "attention_mask": torch.ones(1, prompt).long()}

for line in sys.stdin:
    seconds = []
    for _ in range(int(line)):
        start = time.perf_counter()
        model.generate(**inputs, max_new_tokens=count, min_new_tokens=count, do_sample=False)
        seconds.append(time.perf_counter() - start)
    print(statistics.median(seconds), file=answers, flush=True)
