import os
import subprocess

import pytest

from tests.e2e.harness.box import wait_for


@pytest.mark.linux
def test_no_line_is_awaited_once_the_tree_has_ended():
    from pinfold.run.terminal.readers import is_awaited

    master, slave = os.openpty()
    device = os.fstat(slave).st_rdev
    with open(master, "wb", buffering=0) as keys, open(slave, "rb") as terminal:
        with subprocess.Popen(["sh", "-c", "head -n 1 >/dev/null; :"], stdin=terminal) as parent:
            wait_for(lambda: is_awaited(device, parent.pid))
            keys.write(b"line\n")
        assert not is_awaited(device, parent.pid)
