loader: {}
