source: timm
name: ???
pretrained: false
kwargs: {}
