validate: {}
