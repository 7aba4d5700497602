# docs/reference/config.md describes every key.
defaults:
  - _self_
  - model: resnet18
  - precision: fp32
  - optimize: default
  - suite: default
  - data: synthetic
  - launcher: local
  - sweep: null

batch_size: 1
chunk_size: null
cudnn_benchmark: false
threads: auto
seed: 0
world_size: 1

device: auto
timing:
  warmup: auto
  iterations: auto
  processes: auto
  budget_s: 10
  target: 0.02
timeout_s: 3600

name: null
output_dir: outputs
dry_run: false
fail_fast: false
strict: false
