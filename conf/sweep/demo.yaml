# A tour of sizes, precisions and modes, sized for two CPU cores. On a CPU, HTDemucs takes minutes to
# compile and is many times slower in half precision, so it gets neither.
grid:
  suite: inference
  timing.budget_s: 2
  baseline.batch_size: 1
combinations:
  - {model: resnet18, chunk_size: 64, suite: default}
  - {model: resnet18, chunk_size: 64, batch_size: 4}
  - {model: resnet18, chunk_size: 64, precision: amp_bf16}
  - {model: resnet18, chunk_size: 64, optimize: [channels_last, compile]}
  - {model: htdemucs, batch_size: [1, 2], chunk_size: 0.25s}
  - {model: htdemucs, chunk_size: 0.5s}
  - {model: htdemucs, chunk_size: 0.25s, optimize: channels_last}
