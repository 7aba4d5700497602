# PyTorch's own settings: TF32 in convolutions and RNNs, but not in matrix products.
weights: fp32
autocast: null
tf32: null
