defaults:
  - inference
  - train
