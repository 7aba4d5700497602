"""What `profile` leaves behind: where its page goes, and a form of the profile that can be passed on."""

import json
import shlex
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from bench_runner.config.output_dir import with_home
from bench_runner.core.privacy import command_without_secrets, without_secrets
from bench_runner.profiling.profile import Profile
from bench_runner.report.html.profile_page import write_profile_page
from bench_runner.report.html.template import refuse_unusable_page
from bench_runner.scripts.command import ScriptCommand
from bench_runner.store.store import Store
from bench_runner.store.sweep import new_id


def page_path(out: Path | None, store: Store) -> Path:
    """Returns `out`, or else a new name in the store. Raises UsageError if no page can be written there."""
    if out is None:
        path = store.profiles_dir / f"{new_id()}.html"
        refuse_unusable_page(path, option="output_dir")
    else:
        path = with_home("--out", out).absolute()
        refuse_unusable_page(path)
    return path


def save_page(profile: Profile, path: Path, store: Store) -> None:
    write_profile_page(profile, path)
    if path.parent == store.profiles_dir:
        store.hide_from_git()


def hide_secrets(profile: Profile, command: ScriptCommand) -> Profile:
    """Returns the profile without the tokens and passwords in its command, and in the code that it quotes."""
    return replace(
        profile,
        command=shlex.join(command_without_secrets(command.words)),
        lines=[replace(line, code=without_secrets(line.code)) for line in profile.lines],
        findings=[
            replace(finding, what=without_secrets(finding.what), fix=without_secrets(finding.fix))
            for finding in profile.findings
        ],
        notes=[without_secrets(note) for note in profile.notes],
    )


def profile_as_json(profile: Profile, page: Path | None) -> dict[str, Any]:
    """Returns the object of `profile --format json`, in JSON's own types."""
    content: dict[str, Any] = json.loads(json.dumps(asdict(profile)))
    content["page"] = None if page is None else str(page)
    return content
