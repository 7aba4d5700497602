mode: compile
channels_last: false
