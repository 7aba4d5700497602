collate: {}
