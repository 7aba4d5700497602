# Autocast to fp16. Training scales the loss.
weights: fp32
autocast: fp16
tf32: null
