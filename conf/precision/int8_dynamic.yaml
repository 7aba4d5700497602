# Weights in int8. Activations are scaled as it runs.
weights: fp32
autocast: null
tf32: null
quantize: int8_dynamic
