# Weights and activations in int8, calibrated on `data` or `verify.input`.
weights: fp32
autocast: null
tf32: null
quantize: int8
