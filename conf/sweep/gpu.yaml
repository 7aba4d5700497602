# A first look at a model on a GPU.
grid:
  batch_size: [1, 8, 32]
  precision: [fp32, amp_fp16, amp_bf16]
  optimize: [default, channels_last, compile]
  cudnn_benchmark: true
