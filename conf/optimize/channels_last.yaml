mode: eager
channels_last: true
