"""What model.py runs on. It is a copy of the code that the measurement ran."""
