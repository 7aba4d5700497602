mode: jit
channels_last: false
