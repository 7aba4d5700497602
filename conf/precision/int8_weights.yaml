# For generation: weights in int8, and activations in fp32.
weights: fp32
autocast: null
tf32: null
quantize: int8_weights
