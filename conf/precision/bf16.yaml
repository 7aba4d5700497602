# Weights and inputs in bf16.
weights: bf16
autocast: null
tf32: null
