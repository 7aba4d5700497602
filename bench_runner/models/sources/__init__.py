"""The places that a model can come from, as `model.source` names them. Those of separators are in `separation/`.

Each source is a folder. `spec.py` has its keys. `planning.py` fills them in and pins what will be downloaded, without
torch. `build.py` runs in the worker, and turns the spec into a `Model`.
"""
