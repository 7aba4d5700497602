import torch
from parts import Encoder

model = Encoder().eval()
with torch.inference_mode():
    while True:
        mask = (torch.arange(128) < torch.randint(8, 32, (16, 1))).long()
        model(torch.randint(1, 1000, (16, 128)), attention_mask=mask)  # planted
