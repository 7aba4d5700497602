replay:
  batch_sizes: null
