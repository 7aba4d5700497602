# The three figures of Demucs' tools/bench.py.
train: {batch_size: 2, chunk_size: 10s, optimizer: none}
inference: {}  # one segment, which is the model's own chunk size
track: {length: 40s, shifts: 1, overlap: 0.25, batch_size: 1, threads: 1, cpu_only: true}
