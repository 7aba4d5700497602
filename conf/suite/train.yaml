train: {}
