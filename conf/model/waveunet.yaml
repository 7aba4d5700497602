source: waveunet
width: 32
depth: 5
lstm_layers: 2
default_chunk_size: 4s
