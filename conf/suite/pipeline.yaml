pipeline: {}
