"""Writes each GPU test's outcome and figures as it ends, so that a run which is cut short still leaves them."""

import json
import os
from pathlib import Path


def pytest_runtest_logreport(report):
    if (file := os.environ.get("GPU_FIGURES")) and (report.when == "call" or not report.passed):
        line = {"test": report.nodeid, "outcome": report.outcome, "seconds": round(report.duration, 1)}
        line |= dict(report.user_properties) | ({"cause": report.longreprtext[-1500:]} if not report.passed else {})
        with Path(file).open("a", encoding="utf-8") as figures:
            print(json.dumps(line, default=str), file=figures)
