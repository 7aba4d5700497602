# What test_2_optimum.py gives optimum-benchmark.
defaults:
  - benchmark
  - backend: pytorch
  - scenario: inference
  - launcher: process
  - _self_

name: resnet
backend:
  device: cpu
  model: microsoft/resnet-50
  no_weights: true
  intra_op_num_threads: 1
  inter_op_num_threads: 1
scenario:
  latency: true
  memory: true
  warmup_runs: 5
  iterations: 20
  duration: 0
  input_shapes: {batch_size: 1, height: 64, width: 64}
hydra:
  job:
    chdir: true
