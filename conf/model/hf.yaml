source: hf
name: ???
pretrained: true
kwargs: {}
