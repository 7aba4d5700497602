format: 1
signature: 4e9cb9944eea
model:
  label: custom
  default_chunk_size: null
  loss: l1
  checkpoint: null
  strict: true
  trust_checkpoint: false
  source: custom
  target: /srv/project/net.py:build
  pickle: null
  kwargs:
    norm: null
    width: 5
  root: null
  task: generic
  input:
  - shape:
    - batch
    - 4
    dtype: float
    high: null
    name: null
  labels: null
  output: null
  num_classes: null
  sample_rate: null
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
  train: null
  track: null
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
chunk_size: null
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
name: stopped
output_dir: /srv/project/outputs
dry_run: false
fail_fast: true
strict: false
workdir: /srv/project
snapshot: null
pins:
  model.target: net.py:build
