inference: {}
