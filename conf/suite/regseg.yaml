# @package _global_
# The figures of RegSeg's benchmark.py.
batch_size: 8
cudnn_benchmark: true
baseline:
  cudnn_benchmark: true
model:
  num_classes: 19
suite:
  inference: {batch_size: 1, chunk_size: 1024, aspect: 2}
  train: {chunk_size: 768, optimizer: none}
  loader: {chunk_size: 768, only_with_data: true}
  pipeline: {chunk_size: 768, optimizer: none, only_with_data: true}
