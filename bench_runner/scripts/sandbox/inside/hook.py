"""Starts the sandbox's part in a Python process."""


def install() -> None:
    """Is called once in each Python process of a script, before anything else."""
