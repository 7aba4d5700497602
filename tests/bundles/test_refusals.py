"""A bundle that is damaged, hostile or not trusted is refused before anything is written."""

import json
import stat
import zipfile
from pathlib import Path

import pytest

import bench_runner
from bench_runner.run.bundles import archive
from tests.bundles.projects import CUSTOM, LINEAR, inside, members, write_zip
from tests.harness import QUICK, write
from tests.stored import command

pytestmark = [pytest.mark.quick, pytest.mark.filterwarnings("ignore:Duplicate name")]


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    with inside(tmp_path_factory.mktemp("sender")) as folder:
        write("net.py", LINEAR)
        bench_runner.bundle(bench_runner.sweep(*QUICK, *CUSTOM, "dry_run=true").signature[0], "good.zip")
    return folder / "good.zip"


def refusal(path, *words):
    before = sorted(Path().rglob("*"))
    err = command("reproduce", "--from", path, "dry_run=true", *words, code=2).err
    assert sorted(Path().rglob("*")) == before
    return err


def test_without_trust_it_names_the_code(good):
    assert "net.py:build" in refusal(good) and "--trust" in refusal(good)
    assert "no signature or sweep" in refusal(good, "other", "--trust")


def test_one_that_was_zipped_again_still_runs(good):
    write_zip("again.zip", [("code/", b""), *members(good).items()])
    command("reproduce", "--from", "again.zip", "--trust", "dry_run=true")


def test_any_cut_or_changed_byte_is_refused_or_harmless(good):
    whole = good.read_bytes()
    for length in range(0, len(whole), len(whole) // 20):
        Path("cut.zip").write_bytes(whole[:length])
        assert "damaged" in refusal("cut.zip", "--trust")
    with zipfile.ZipFile(good) as file:
        middles = [info.header_offset + 30 + len(info.filename) + info.compress_size // 2 for info in file.infolist()]
    for place in middles:
        Path("flipped.zip").write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        assert "damaged" in refusal("flipped.zip", "--trust")


def link(name):
    member = zipfile.ZipInfo(name)
    member.external_attr = (stat.S_IFLNK | 0o777) << 16
    return member


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("../escape.py", "out of its folder"),
        ("code/../../escape.py", "out of its folder"),
        ("/escape.py", "out of its folder"),
        ("..\\escape.py", "out of its folder"),
        ("C:/escape.py", "out of its folder"),
        ("code/.git/config", "out of its folder"),
        (link("code/link"), "is a link"),
        ("results.parquet", "twice"),
        ("code/sitecustomize.py", "was added"),
    ],
    ids=lambda value: getattr(value, "filename", value),
)
def test_a_member_that_no_bundle_has(good, name, message):
    write_zip("bad.zip", [*members(good).items(), (name, b"..")])
    assert message in refusal("bad.zip", "--trust")


def test_a_file_that_is_missing_or_replaced(good):
    contents = members(good)
    (net,) = (name for name in contents if name.endswith("net.py"))
    for lacking in (net, "bundle.json", "results.parquet"):
        write_zip("bad.zip", [item for item in contents.items() if item[0] != lacking])
        assert Path(lacking).name in refusal("bad.zip", "--trust")
    write_zip("bad.zip", (contents | {net: contents[net].replace(b"2", b"3")}).items())
    assert "not the file that was packed" in refusal("bad.zip", "--trust")


EDITS = {
    "newer bench-runner": lambda manifest: manifest.update(format=2, experiments=None),
    "wrong form": lambda manifest: manifest.update(files=[]),
    "does not give that signature": lambda manifest: manifest["experiments"][0]["config"].update(seed=5),
    "'/tmp' leads out": lambda manifest: manifest["experiments"][0]["config"].update(workdir="/tmp"),
    "..' leads out": lambda manifest: manifest["experiments"][0]["config"].update(workdir="/BUNDLE/.."),
    "'../up' may lead": lambda manifest: manifest["code"][0]["folders"].append("../up"),
    "'/up' may lead": lambda manifest: manifest["code"][0]["links"].update(lib="/up"),
    "two things": lambda manifest: manifest["code"][0]["links"].update(code="inputs"),
    "code of an experiment": lambda manifest: manifest["experiments"][0].update(code=4),
}


@pytest.mark.parametrize("message", EDITS)
def test_an_edited_manifest(good, message):
    contents = members(good)
    manifest = json.loads(contents["bundle.json"])
    EDITS[message](manifest)
    write_zip("bad.zip", (contents | {"bundle.json": json.dumps(manifest)}).items())
    assert message in refusal("bad.zip", "--trust")


@pytest.mark.parametrize(("size_bytes", "message"), [(2**29, "100 times"), (2**37, "64 GiB")])
def test_a_size_past_a_limit_is_refused_unread(good, size_bytes, message):
    write_zip("bomb.zip", members(good).items())
    with zipfile.ZipFile("bomb.zip", "a") as file:
        file.writestr("inputs/1/zeros.pt", b"")
        file.getinfo("inputs/1/zeros.pt").file_size = size_bytes
    assert message in refusal("bomb.zip", "--trust").replace("64.0", "64")


def test_the_sender_meets_a_limit_first_and_no_file_is_left(monkeypatch):
    signature = bench_runner.sweep(*QUICK, "dry_run=true").signature[0]
    monkeypatch.setattr(archive, "MAX_BUNDLE_MANIFEST_BYTES", 100)
    assert "limit" in command("bundle", signature, "--out", "out/study.zip", code=2).err
    assert list(Path("out").iterdir()) == []
