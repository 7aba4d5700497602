# Autocast to bf16.
weights: fp32
autocast: bf16
tf32: null
