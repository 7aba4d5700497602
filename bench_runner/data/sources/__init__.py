"""The data sets that `data=NAME` chooses from. `spec.py` has their keys, and each has a module with its `build`."""
