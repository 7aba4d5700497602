format: 1
signature: '26af268565df'
model:
  label: linear
  default_chunk_size: null
  loss: l1
  checkpoint: null
  checkpoint_key: null
  strict: true
  trust_checkpoint: false
  example: null
  step: null
  source: hydra
  method: null
  root: /srv/project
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
  config: /srv/project/conf/model/linear.yaml
  key: null
  overrides: []
  kwargs: {}
  contents:
    _target_: torch.nn.Linear
    in_features: 4
    out_features: 2
precision:
  weights: fp32
  autocast: null
  tf32: null
  quantize: null
  float_layers: null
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
  generate: null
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
memory_limit: null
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
      quantize: null
      float_layers: null
    optimize:
      mode: eager
      channels_last: false
      compile_mode: null
  first_values: null
  sections: null
variants: null
verify:
  enabled: true
  tolerance: null
  input: null
  min_agreement: null
  min_snr_db: null
  min_cosine: null
  stage: null
profile: false
save_artifact: false
save_allocations: false
timeout_s: 3600.0
launcher:
  kind: local
name: hydra
output_dir: /srv/project/outputs
dry_run: false
fail_fast: false
strict: false
workdir: /srv/project
snapshot: null
swept: null
pins: {}
