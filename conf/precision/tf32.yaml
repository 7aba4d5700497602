# TF32 everywhere.
weights: fp32
autocast: null
tf32: true
