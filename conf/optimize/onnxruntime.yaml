mode: onnxruntime
channels_last: false
