"""The manual is true: its tutorials run as they are written, and every other command and link in it is valid."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from bench_runner.cli.commands import COMMANDS
from bench_runner.cli.parsers import parse
from bench_runner.config.planning.planner import plan_sweep
from tests.harness import ROOT, write
from tests.repository import commit, edit, git

PAGES = {
    str(page.relative_to(ROOT)).removeprefix("docs/"): page
    for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), ROOT / "outputs/README.md"])
}
GUIDES = [page for page in PAGES if page.startswith("guides/") and page != "guides/troubleshooting.md"]
NEEDS_USERS_FILES = re.compile(
    r"\.py:|\.path=|\.root=|\.checkpoint=|\.config=|\.name=|\.file=|--config-(dir|path)|no_autograd|photo"
)


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", PAGES[page].read_text(), re.MULTILINE | re.DOTALL)


def test_the_reference_pages_are_current():
    subprocess.run([sys.executable, ROOT / "docs/generate.py", "--check"], check=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "pages",
    [
        ("start/quickstart.md", "guides/results.md"),
        ("guides/python.md",),
        ("guides/data.md",),
        ("guides/sweeps.md",),
        ("guides/plugins.md",),
    ],
    ids=lambda pages: pages[0],
)
def test_a_tutorial_runs_as_it_is_written(pages):
    """A block whose first line is a comment with a file's name is that file."""
    if pages == ("guides/data.md",):
        pytest.importorskip("PIL")
        pytest.importorskip("soundfile")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    # What a tutorial installs goes into its own folder.
    environment |= {"PIP_TARGET": "site", "PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}
    environment["PYTHONPATH"] = os.pathsep.join([str(Path("site").absolute()), str(ROOT)])
    scripts = {"sh": [], "python": []}
    for kind, text in (block for page in pages for block in blocks(page)):
        if named := re.match(r"# (\S+\.(py|yaml|toml))\n", text):
            write(named[1], text)
        elif kind in scripts:
            scripts[kind].append(text)
    assert scripts["sh"] or scripts["python"]
    for command, kind in ((["bash", "-euo", "pipefail", "-c"], "sh"), ([sys.executable, "-c"], "python")):
        done = subprocess.run([*command, "\n".join(scripts[kind])], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
def test_the_recipe_for_ci_fails_a_slower_branch():
    (workflow,) = (yaml.safe_load(text) for kind, text in blocks("guides/regressions.md") if kind == "yaml")
    (script,) = (step["run"] for step in workflow["jobs"]["speed"]["steps"] if step.get("id") == "gate")
    edit("upstream")
    commit(cwd="upstream")
    git("clone", "upstream", "runner")
    edit("runner", seconds=0.0044)
    commit(cwd="runner")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT)}
    done = subprocess.run(["bash", "-ec", script], cwd="runner", env=environment, capture_output=True, text=True)
    assert done.returncode == 1 and "takes 10.0% longer" in Path("runner/comment.md").read_text(), done.stderr


@pytest.mark.quick
@pytest.mark.parametrize("page", PAGES)
def test_commands_and_links(page):
    lines = [line for kind, text in blocks(page) if kind == "sh" for line in text.replace("\\\n", " ").splitlines()]
    for line in (line for line in lines if line.startswith("bench-runner")):
        name, arguments = parse(shlex.split(line.partition(" > ")[0], comments=True)[1:])
        if not name and not arguments.script and not NEEDS_USERS_FILES.search(line):
            assert plan_sweep(arguments.overrides, arguments.multirun).experiments
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.quick
@pytest.mark.parametrize("page", ["start/quickstart.md", *GUIDES])
def test_a_guide_starts_with_a_command_and_its_output(page):
    kinds = [kind for kind, text in blocks(page) if not re.match(r"# (net|infer)\.py", text)]
    assert kinds[0] in ("sh", "python") and kinds[1] == "text"


@pytest.mark.quick
def test_the_readme_links_to_every_page():
    readme = PAGES["README.md"].read_text()
    manual = [name for name, path in PAGES.items() if path.is_relative_to(ROOT / "docs")]
    assert [page for page in manual if f"(docs/{page})" not in readme] == []


@pytest.mark.quick
def test_the_paths_that_contributors_are_sent_to_exist():
    paths = re.findall(r"`(\w[\w/]*/(?:\w+\.py)?)`", PAGES["CONTRIBUTING.md"].read_text())
    missing = [path for path in paths if not (ROOT / path).exists() and not (ROOT / "bench_runner" / path).exists()]
    assert paths and missing == []


@pytest.mark.quick
@pytest.mark.parametrize("name", COMMANDS)
def test_each_commands_help_has_examples_that_parse(name, capsys):
    with pytest.raises(SystemExit):
        parse([name, "--help"] if name else ["--help"])
    examples = re.findall(r"^  bench-runner (.*)", capsys.readouterr().out, re.MULTILINE)
    assert examples and all(parse(shlex.split(example))[0] == name for example in examples)
