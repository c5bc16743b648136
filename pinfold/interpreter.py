"""Starts a part of pinfold in a Python process of its own."""

import os
import sys

_BOOT = """\
import sys
if (root := sys.argv.pop(1)) not in sys.path:
    sys.path.insert(0, root)
from {module} import main
main(*sys.argv[1:])
"""


def command_for(module: str, *arguments: str) -> list[str]:
    """It runs this copy's `module.main`, and imports nothing from the current folder or PYTHONPATH."""
    root = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    return [sys.executable, "-E", "-P", "-c", _BOOT.format(module=module), root, *arguments]
