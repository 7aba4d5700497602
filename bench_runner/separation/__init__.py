"""Audio source separation: the model sources `demucs`, `dora` and `msst`, the data set `stems`, and its augmentations.

Each source is a folder with `spec.py`, `planning.py` and `build.py`, as in `models/sources/`.
"""
