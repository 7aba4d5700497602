# Where throughput levels off, and which batch no longer fits.
grid:
  batch_size: [1, 2, 4, 8, 16, 32, 64, 128]
