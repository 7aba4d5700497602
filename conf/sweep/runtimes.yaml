# The runtimes on a CPU. It needs the onnxruntime and openvino extras, and for int8 real input.
grid:
  suite: inference
  device: cpu
combinations:
  - {optimize: default}
  - {optimize: [onnxruntime, openvino], precision: [fp32, int8, int8_dynamic]}
  - {optimize: openvino, precision: amp_bf16}
