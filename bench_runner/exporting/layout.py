"""The names of the files in an export's folder."""

from pathlib import Path

CODE = {"export": "model.py", "reference": "check/reference.py", "baseline": "check/baseline.py"}  # by side
RUNNER = "run.py"
STARTUP = "startup/sitecustomize.py"  # which run.py has Python run
MODULES = "modules"  # in the folder of a script with several: an export of each
SAMPLES = "check/samples.pt"
PROCESSOR = "check/processor"
ORIGINAL = "original.pt"
FIRST_VARIANT = "check/original.pt"  # the reference's module, if the export is of another variant
RECORD = "export.json"
TRAINING = "training.json"  # the record of a training script's setting, in place of RECORD
CURVES = "curves.html"
RANGES = "check/ranges.json"  # of shapes, one for each program of `replay`
REQUIREMENTS = "requirements.txt"
NUMPY_REQUIREMENTS = "requirements-numpy.txt"  # only if the export has a NumPy form


def reference_module_in(folder: Path) -> Path:
    """Returns the file of the module that the reference and the baseline load."""
    first_variant = folder / FIRST_VARIANT
    return first_variant if first_variant.exists() else folder / ORIGINAL


def pickles_in(folder: Path) -> list[Path]:
    """Returns the files that `storage.read` takes."""
    return sorted(file.with_suffix(".pt") for file in folder.rglob("*.needs"))
