"""What a bundle holds, and what it must not. Nothing here starts a worker."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest
import torch
import yaml

import bench_runner
from bench_runner.config.listing import Listings
from bench_runner.run.bundles.credentials import without_credentials
from bench_runner.store.snapshots.taking import Snapshots
from tests.bundles.projects import CUSTOM, LINEAR, SECRET, all_text, file_names, inside, members
from tests.harness import QUICK, experiment, write
from tests.repository import git
from tests.stored import command, store_sweep

pytestmark = pytest.mark.quick

FROM = ["--from", "study.zip", "--trust", "dry_run=true", "output_dir=mine", "--format", "json"]


def planned(*overrides):
    """Plans one experiment, which is enough to bundle it, and returns its signature."""
    return bench_runner.sweep(*QUICK, *overrides, "dry_run=true").signature[0]


def signatures(*words):
    return json.loads(command("reproduce", *FROM, *words).out)["signatures"]


def test_no_secret_of_any_kind_gets_in(monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "from-the-environment")
    git("init")
    git("remote", "add", "origin", f"https://{SECRET}@example.invalid/net.git")
    names = ".env", "token.txt", "credentials.json", "deploy.pem", "settings.yaml", "requirements.txt"
    write("net.py", f"{LINEAR}FILES = {names!r}\nWANDB_API_KEY = 'written-in-code'\n")
    write("upload.py", f"login({SECRET!r}, 'from-the-environment')\n")
    write("secrets.py", "WORDS = 'in-an-unused-module'\n")
    for name in names[:4]:
        write(name, "in-a-private-file")
    write("settings.yaml", "width: 3\ndb:\n  password: among-settings\n")
    write("requirements.txt", "lib @ git+https://me:in-a-pip-url@example.invalid/lib.git\n")
    setup = 'launcher.setup=["export KEY=in-a-shell-line"]'
    signature = planned(*CUSTOM, "+model.kwargs.token='${oc.env:HUB_TOKEN}'", "launcher=slurm", setup)
    packed = bench_runner.bundle(signature, "study.zip")

    text = all_text("study.zip")
    secrets = ["from-the-environment", "written-in-code", "in-an-unused-module", "in-a-private-file", "among-settings"]
    assert [secret for secret in [*secrets, SECRET, "in-a-pip-url", "in-a-shell-line"] if secret in text] == []
    assert "width: 3" in text and packed["variables"] == ["HUB_TOKEN"]
    assert {Path(file["name"]).name for file in packed["left_out"]} == {*names[:4], "secrets.py"}
    assert {file["name"] for file in packed["files"]} == members("study.zip").keys() - {"bundle.json"}
    assert signatures() == [signature]


@pytest.mark.parametrize(
    "line",
    [
        'Tokenizer(pad_token="<pad>", eos_token="<extra_id_0>", token=None, cls_token="[CLS]")',
        'load(key="encoder.layer1.weight", checkpoint_key="model_ema_9999")',
        'password = os.environ["DB_PASSWORD"]; API_KEY = "OPENAI_API_KEY"; secret = get_secret()',
        'url = f"https://{user}:{password}@example.invalid"; task = "mask-prediction-with-a-long-name-2"',
    ],
)
def test_code_that_only_sounds_secret_stays_as_it_is(line):
    assert without_credentials(Path("net.py"), line.encode(), is_code=True) == line.encode()


def test_rows_lose_hosts_folders_and_secrets_and_can_be_imported(tmp_path):
    failure = {"status": "error", "error": f"{tmp_path}/net.py on some-host: bad {SECRET}", "slurm_node": "node7"}
    store_sweep("seed=0,1", "suite=inference", "name=study", figures=lambda row: failure if row["seed"] else {})
    command("bundle", "study", "--out", "study.zip")
    text = all_text("study.zip")
    assert [word for word in (str(tmp_path), "some-host", "node7", SECRET) if word in text] == []
    shutil.unpack_archive("study.zip", "read")
    assert bench_runner.import_results("read/results.parquet", output_dir="theirs")["rows"] == 2
    assert bench_runner.load(output_dir="theirs").time_s[0] == 1 / 1024
    assert "imported" in command("bundle", "study", "--out", "other.zip", "output_dir=theirs", code=2).err


@pytest.mark.parametrize("argument", [f"hub={SECRET}", "login.password=swordfish", "url='https://me:word@x.invalid'"])
def test_a_secret_that_the_signature_covers_is_refused(argument):
    write("net.py", LINEAR)
    err = command("bundle", planned(*CUSTOM, f"+model.kwargs.{argument}"), "--out", "study.zip", code=2).err
    assert "oc.env" in err and not list(Path().glob("*study*"))


def test_helper_keys_lose_their_folders(tmp_path):
    write("net.py", LINEAR)
    torch.save({}, "last.pt")
    signature = planned(*CUSTOM, f"+runs={tmp_path}", "model.checkpoint=${runs}/last.pt")
    bench_runner.bundle(signature, "study.zip")
    assert all_text("study.zip").count(str(tmp_path)) == 1  # the pin of net.py, which lies in no checkout
    assert signatures() == [signature]


def test_a_checkpoint_with_a_token_or_other_bytes_is_refused():
    write("net.py", LINEAR)
    torch.save({"state_dict": {}, "hyper_parameters": {"hub": SECRET}}, "last.ckpt")
    signature = planned(*CUSTOM, "model.checkpoint=last.ckpt")
    assert "token" in command("bundle", signature, "--out", "study.zip", code=2).err
    torch.save({"state_dict": {}}, "last.ckpt")
    assert "replaced" in command("bundle", signature, "--out", "study.zip", code=2).err


def test_weights_that_the_code_loads_are_left_out_once_they_changed(store):
    write("net.py", f"{LINEAR}torch.load('start.pt')\n")
    torch.save(torch.ones(1), "start.pt")
    snapshot = Snapshots(store, print).of(experiment(*CUSTOM).plain)
    store_sweep(*CUSTOM, "name=study", figures=lambda row: {"snapshot": snapshot})
    assert bench_runner.bundle("study", "before.zip")["left_out"] == []
    os.utime("start.pt", (time.time() + 5,) * 2)
    assert len(bench_runner.bundle("study", "after.zip")["left_out"]) == 1
    assert file_names("before.zip") - file_names("after.zip") == {"start.pt"}


def write_photos(folder, content="pixels"):
    for name in ("a/0.png", "b/0.png", "labels.txt"):
        write(f"{folder}/{name}", content)


def test_a_data_set_is_named_and_only_a_true_copy_is_taken():
    write("net.py", f"{LINEAR}FOLDER = 'photos'; LABELS = 'labels.txt'\n")
    write_photos("photos")
    signature = planned(*CUSTOM, "suite=loader", "data=image_folder", "data.path=photos")
    (data_set,) = bench_runner.bundle(signature, "study.zip")["data_sets"]
    assert "pixels" not in all_text("study.zip") and data_set["name"] == "photos"

    write_photos("longer", "more pixels")
    write_photos("edited", "PIXELS")
    for words in ([], ["data.path=longer"], ["data.path=edited"]):
        assert data_set["digest"] in command("reproduce", *FROM, *words, code=2).err and not Path("mine").exists()
    write_photos("my copy")
    assert signatures("data.path=my copy") == [signature]
    assert yaml.safe_load(Path(f"mine/xps/{signature}/config.yaml").read_text())["data"]["path"].endswith("my copy")
    assert signatures("data=synthetic") != [signature]


def test_each_of_a_sweeps_data_sets_is_found_by_its_digest():
    write_photos("small")
    write_photos("large", "more pixels")
    store_sweep("suite=loader", "data=image_folder", "data.path=small,large", "name=study")
    theirs = bench_runner.bundle("study", "study.zip")["signatures"]
    assert signatures("data.path=large,small") == theirs
    assert signatures(theirs[1], "data.path=large") == theirs[1:]


def test_the_data_of_a_custom_data_set_stays_out():
    write("net.py", f"{LINEAR}def data(root):\n    return torch.load('items.pt')\n")
    write("corpus/one.txt", "some words")
    torch.save(torch.ones(3), "items.pt")
    signature = planned(*CUSTOM, "suite=loader", "data=custom", "data.target=net.py:data", "+data.kwargs.root=corpus")
    bench_runner.bundle(signature, "study.zip")
    assert not {"items.pt", "one.txt"} & file_names("study.zip")
    shutil.move("corpus", "copy")
    assert "data.kwargs.root=PATH" in command("reproduce", *FROM, code=2).err
    assert signatures("data.kwargs.root=copy") == [signature]


def test_a_folder_that_only_the_code_names_is_named_with_its_digest():
    git("init")
    write("net.py", f"{LINEAR}def data():\n    return list(Path('texts').glob('*.txt'))\n")
    write("texts/one.txt", "some words")
    packed = bench_runner.bundle(
        planned(*CUSTOM, "suite=loader", "data=custom", "data.target=net.py:data"), "study.zip"
    )
    (left_out,) = packed["left_out"]
    assert "some words" not in all_text("study.zip") and Listings().digest(Path("texts")) in left_out["reason"]


def test_only_text_that_starts_a_path_of_the_senders_is_rewritten(tmp_path):
    git("init")  # around the working folder, and not around the code
    Path("disk").mkdir()
    same = f'A = ["//", "/", "~/", "~/.cache", "/tmp", "/v1/models", root + "{tmp_path}", f"{{root}}{tmp_path}", ~(a)]'
    with inside(tmp_path.with_name(f"{tmp_path.name}-code")) as code:
        write("net.py", f'{same}\nB = f"{tmp_path}/disk/epoch{{n}}.pt"\n')
    with inside("work"):
        bench_runner.bundle(planned(*CUSTOM, f"model.target={code}/net.py:build"), "../study.zip")
    signatures()
    (copy,) = Path("mine/bundles").rglob("net.py")
    first, second = copy.read_text().splitlines()
    assert first == same and second.startswith(f'B = f"{tmp_path}/mine/bundles/') and second.endswith('epoch{n}.pt"')


def test_edits_in_an_unpacked_bundle_are_neither_run_nor_lost():
    with inside("alice"):
        write("net.py", LINEAR)
        bench_runner.bundle(planned(*CUSTOM), "../study.zip")
    signatures()
    signatures()
    (copy,) = Path("mine/bundles").glob("*/code/*/alice/net.py")
    copy.write_text("# mine\n")
    signatures()
    assert sorted(file.read_text() for file in Path("mine/bundles").rglob("net.py")) == ["# mine\n", LINEAR]


def test_a_file_is_never_overwritten():
    signature = planned("suite=inference")
    write("study.zip", "mine")
    assert "exists" in command("bundle", signature, "--out", "study.zip", code=2).err
    assert Path("study.zip").read_text() == "mine"
