format: 1
signature: 1f12a24ed36d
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
batch_size: 3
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
  kind: slurm
  wait: true
  partition: null
  constraint: null
  account: null
  qos: null
  gpus_per_node: null
  gpus_per_task: null
  gres: null
  nodes: null
  cpus_per_task: null
  cpus_per_gpu: null
  mem_gb: null
  mem_per_cpu: null
  mem_per_gpu: null
  timeout_min: null
  signal_delay_s: 10
  max_num_timeout: 3
  jobs: null
  array_parallelism: 256
  setup: []
  python: null
  name: null
  comment: null
  nodelist: null
  exclude: null
  exclusive: false
  srun_args: []
  additional_parameters: {}
  tasks_per_node: 1
  stderr_to_stdout: true
  submitit_folder: null
name: cluster
output_dir: /srv/project/outputs
dry_run: false
fail_fast: false
strict: false
workdir: /srv/project
snapshot: null
pins: {}
