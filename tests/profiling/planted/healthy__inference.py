import torch
from parts import Encoder

model = Encoder().eval()
with torch.inference_mode():
    while True:
        mask = (torch.arange(64) < torch.randint(56, 65, (16, 1))).long()
        model(torch.randint(1, 1000, (16, 64)), attention_mask=mask).tolist()
