grid:
  optimize: [default, channels_last, jit, compile]
