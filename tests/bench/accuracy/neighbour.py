import subprocess
import sys
from contextlib import contextmanager


@contextmanager
def neighbour(is_busy):
    with subprocess.Popen([sys.executable, "-c", f"while {is_busy}: pass"]) as process:
        try:
            yield
        finally:
            process.kill()
