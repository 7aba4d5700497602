source: torchvision
name: ???
pretrained: false
kwargs: {}
