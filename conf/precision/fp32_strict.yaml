# No TF32 anywhere.
weights: fp32
autocast: null
tf32: false
