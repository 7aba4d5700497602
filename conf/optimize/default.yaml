mode: eager
channels_last: false
