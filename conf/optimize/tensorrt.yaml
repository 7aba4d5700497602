mode: tensorrt
channels_last: false
