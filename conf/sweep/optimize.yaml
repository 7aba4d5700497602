grid:
  optimize: [default, channels_last, jit, compile, compile_reduce_overhead, compile_max_autotune, aot]
