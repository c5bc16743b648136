"""Starts a part of pinfold in a fresh Python.

Only `doctor` has a launcher of its own, as it tries a whole pinfold with a folder added to `sys.path`.
"""

import os
import signal
import socket
import sys
from collections.abc import Iterable, Sequence

from fsguard.channel import Channel
from fsguard.spawning import start_helper
from pinfold import imports

# Some Pythons find their shared library only by these.
_KEPT_VARIABLES = ("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH")
# What `pinfold.imports` needs is loaded before `root`, which may be a workspace, comes first.
_BOOT = """\
import collections.abc, importlib.machinery, sys, typing
root, *folders = sys.argv.pop(1).split("\\n")
sys.path += [folder for folder in folders if folder not in sys.path]
if root not in sys.path:
    sys.path.insert(0, root)
import pinfold.imports
pinfold.imports.narrow()
from {module} import main
main(*sys.argv[1:])
"""


def command_for(module: str, *arguments: str, only: Sequence[str] | None = None) -> list[str]:
    """A command that runs this copy's `module.main`, and imports nothing from its folder or PYTHONPATH.

    With `only`, it finds libraries in those folders alone, and runs no `.pth` file.
    """
    flags = ["-E", "-P"] if only is None else ["-I", "-S"]
    folders = "\n".join([imports.ROOT, *map(os.path.abspath, only or ())])
    return [sys.executable, *flags, "-c", _BOOT.format(module=module), folders, *arguments]


class Helper:
    """A fresh Python that runs `module.main`, with a channel as its stdin and no variable of the user's."""

    def __init__(self, module: str, import_path: Sequence[str], accepts: Iterable[type]) -> None:
        near, far = socket.socketpair()
        environment = {name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ}
        with far:
            self.pid = start_helper(command_for(module, only=import_path), environment, far.fileno())
        self.channel = Channel(near, accepts, queued=True)

    def kill(self) -> None:
        os.kill(self.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        os.waitpid(self.pid, 0)
        self.channel.close()
