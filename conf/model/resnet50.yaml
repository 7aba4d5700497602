source: resnet
depth: 50
num_classes: 1000
default_chunk_size: 224
