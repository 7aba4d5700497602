source: resnet
depth: 18
num_classes: 1000
default_chunk_size: 224
