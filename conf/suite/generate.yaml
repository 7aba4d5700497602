generate: {}
