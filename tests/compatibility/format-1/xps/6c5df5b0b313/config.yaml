format: 1
signature: 6c5df5b0b313
model:
  label: waveunet
  default_chunk_size: 4s
  loss: l1
  checkpoint: null
  strict: true
  trust_checkpoint: false
  source: waveunet
  width: 4
  depth: 2
  lstm_layers: 2
  sample_rate: 44100
precision:
  weights: fp32
  autocast: null
  tf32: null
optimize:
  mode: eager
  channels_last: false
  compile_mode: null
suite:
  inference:
    batch_size: null
    chunk_size: null
    aspect: null
    threads: null
    cpu_only: null
  train:
    batch_size: null
    chunk_size: null
    aspect: null
    threads: null
    cpu_only: null
    optimizer: sgd
    lr: 0.001
    momentum: 0.9
    weight_decay: 0.0
    loss_scale: dynamic
    find_unused_parameters: false
  track:
    batch_size: null
    chunk_size: null
    aspect: null
    threads: null
    cpu_only: null
    overlap: 0.25
    shifts: 1
    split: true
    full_chunks: null
    file: null
    length: 0.2s
    time_limit_s: null
  loader: null
  collate: null
  pipeline: null
  validate: null
data:
  workers: 2
  prefetch_factor: 2
  pin_memory: true
  persistent_workers: false
  collate: default
  prefetcher: false
  shuffle: true
  drop_last: null
  mean:
  - 0.485
  - 0.456
  - 0.406
  std:
  - 0.229
  - 0.224
  - 0.225
  source: synthetic
  items: 1024
batch_size: 1
world_size: 1
chunk_size: 0.05s
cudnn_benchmark: false
threads: 1
seed: 0
device: cpu
timing:
  warmup: 3
  iterations: 3
  processes: 2
  budget_s: 10.0
  target: 0.02
baseline:
  enabled: true
  precision: fp32
  optimize: default
  cudnn_benchmark: false
  batch_size: null
  chunk_size: null
  resolved:
    precision:
      weights: fp32
      autocast: null
      tf32: null
    optimize:
      mode: eager
      channels_last: false
      compile_mode: null
verify:
  enabled: true
  tolerance: null
  input: null
profile: false
save_artifact: false
timeout_s: 3600.0
launcher:
  kind: local
name: audio
output_dir: /srv/project/outputs
dry_run: false
fail_fast: false
strict: false
workdir: /srv/project
snapshot: null
pins: {}
