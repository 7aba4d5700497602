mode: openvino
channels_last: false
