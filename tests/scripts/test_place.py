import json
import sys
from types import SimpleNamespace

import pytest

from bench_runner.scripts import place

pytestmark = pytest.mark.quick
PACKAGES = "/env/lib/python3.11/site-packages"


@pytest.fixture
def run_as(monkeypatch):
    def set_main(file):
        monkeypatch.setitem(sys.modules, "__main__", SimpleNamespace(__file__=str(file)))
        place.is_users_file.cache_clear()

    yield set_main
    place.is_users_file.cache_clear()


def test_libraries_and_generated_code_are_not_the_users(run_as):
    run_as("/project/train.py")
    assert place.is_users_file("/project/nets/unet.py")
    for file in (f"{PACKAGES}/demucs/apply.py", json.__file__, place.__file__, "<eval_with_key>.3"):
        assert not place.is_users_file(file)


def test_the_package_that_a_command_runs_is_the_users(run_as, tmp_path):
    console_script = tmp_path / "bin" / "demucs"
    console_script.parent.mkdir()
    console_script.write_text("import sys\nfrom demucs.separate import main\nsys.exit(main())\n")
    for main in (console_script, f"{PACKAGES}/demucs/__main__.py"):
        run_as(main)
        assert place.is_users_file(f"{PACKAGES}/demucs/apply.py")
        assert not place.is_users_file(f"{PACKAGES}/julius/resample.py")


def test_the_users_line_is_found_through_a_library():
    found = json.loads("{}", object_hook=lambda _: place.user_place(sys._getframe(1)))
    assert found == place.Place(__file__, sys._getframe().f_lineno - 1)
