# Weights and inputs in fp16. Training keeps fp32 master weights and scales the loss.
weights: fp16
autocast: null
tf32: null
