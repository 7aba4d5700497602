format: 1
signature: 'e6a724ce44ed'
model:
  label: custom
  default_chunk_size: null
  loss: cross_entropy
  checkpoint: /srv/project/weights.pt
  checkpoint_key: null
  strict: true
  trust_checkpoint: false
  example: null
  step: null
  source: custom
  method: null
  root: null
  task: classification
  input:
  - shape:
    - batch
    - 3
    - chunk
    - chunk
    dtype: float
    high: null
    name: null
  labels: null
  output: null
  num_classes: null
  sample_rate: null
  target: /srv/project/net.py:build
  pickle: null
  kwargs: {}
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
batch_size: 2
world_size: 1
chunk_size: 8
cudnn_benchmark: false
threads: 2
seed: 0
device: cpu
memory_limit: null
timing:
  warmup: 0
  iterations: 1
  processes: 1
  budget_s: 10.0
  target: 0.02
baseline:
  enabled: false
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
  enabled: false
  tolerance: null
  input: null
  min_agreement: null
  min_snr_db: null
  min_cosine: null
  stage: null
profile: false
save_artifact: false
save_allocations: true
timeout_s: 3600.0
launcher:
  kind: local
name: fit
output_dir: /srv/project/outputs
dry_run: false
fail_fast: false
strict: false
workdir: /srv/project
snapshot: null
swept: null
pins:
  model.target: net.py:build
  model.checkpoint: sha256:5d8141bb6139c360f2eb0ecdbd38d8322eda217cd3de7ceb4ba2994ff070e31b
