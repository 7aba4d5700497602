"""The names of the files in an export's folder."""

CODE = {"export": "model.py", "reference": "check/reference.py", "baseline": "check/baseline.py"}  # by side
SAMPLES = "check/samples.pt"
PROCESSOR = "check/processor"
ORIGINAL = "original.pt"
FIRST_VARIANT = "check/original.pt"  # the reference's module, if the export is of another variant
RECORD = "export.json"
