track: {}
