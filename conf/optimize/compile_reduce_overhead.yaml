mode: compile
channels_last: false
compile_mode: reduce-overhead
