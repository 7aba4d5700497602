source: segnet
width: 128
num_classes: 19
default_chunk_size: 512x1024
