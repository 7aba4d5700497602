mode: aot
channels_last: false
