# What `make run` measures, sized for two CPU cores. On a CPU, HTDemucs takes minutes to compile and
# is many times slower in half precision, so it gets neither.
grid:
  suite: inference
  timing.budget_s: 2
combinations:
  - {model: resnet18, suite: default, batch_size: [1, 4], chunk_size: [64, 128]}
  - {model: resnet18, chunk_size: 64, precision: amp_bf16}
  - {model: resnet18, chunk_size: 64, optimize: [channels_last, jit, compile]}
  - {model: htdemucs, batch_size: [1, 2], chunk_size: 0.25s}
  - {model: htdemucs, chunk_size: 0.5s, optimize: [default, channels_last]}
