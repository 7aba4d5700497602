"""Writes the export of a training script's setting. It holds no weights, data or path."""

from dataclasses import asdict
from pathlib import Path

from bench_runner.exporting import layout, support
from bench_runner.portable.train_setting import TrainSetting, TrainTarget

_MODEL = '''"""A setting for a training script. README.md says what was measured.

python run.py train.py ARGS
"""

import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE))
from {package} import train_setting

sys.path.remove(str(HERE))

SETTING = {setting}
TARGET = {target}


def _script_run(codes, marks_folder, first_pid):
    from {package} import train_run

    setting = train_setting.TrainSetting.from_json(SETTING)
    return train_run.TrainRun(setting, train_setting.TrainTarget(**TARGET), marks_folder)


def _script_report(codes, marks_folder):
    if getattr(sys, "_export_run", None):
        sys._export_run.report()
'''


def write_setting(folder: Path, setting: TrainSetting, target: TrainTarget) -> Path:
    """Returns the folder's run.py."""
    text = _MODEL.format(package=support.package_name(), setting=_code_of(setting), target=_code_of(target))
    (folder / layout.CODE["export"]).write_text(text, encoding="utf-8")
    support.copy_into(folder)
    support.keep_only_used(folder)
    support.copy_launcher_into(folder)
    return folder / layout.RUNNER


def _code_of(value: TrainSetting | TrainTarget) -> str:
    lines = [f"    {name!r}: {item!r}," for name, item in asdict(value).items()]
    return "\n".join(["{", *lines, "}"])
