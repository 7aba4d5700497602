generate:
  decoding: auto
