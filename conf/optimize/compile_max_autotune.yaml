mode: compile
channels_last: false
compile_mode: max-autotune
