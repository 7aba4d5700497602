import errno
import os
from pathlib import Path

import pytest

from bench_runner.store.json_files import read_json, write_json

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("code", [errno.EEXIST, errno.EIO])
def test_a_link_that_nfs_made_and_then_reported_as_failed_counts(monkeypatch, tmp_path, code):
    def link(path, target):
        os.link(target, path)
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(Path, "hardlink_to", link)
    write_json(tmp_path / "claim", {"owner": "first"}, exclusive=True)
    with pytest.raises(FileExistsError):
        write_json(tmp_path / "claim", {"owner": "second"}, exclusive=True)
    assert read_json(tmp_path / "claim", ())["owner"] == "first" and os.listdir(tmp_path) == ["claim"]  # noqa: PTH208
