"""Starts a part of pinfold in a Python process of its own."""

import os
import sys

# What `pinfold.imports` needs is loaded before `root`, which may be a workspace, comes first.
_BOOT = """\
import collections.abc, importlib.machinery, sys, typing
if (root := sys.argv.pop(1)) not in sys.path:
    sys.path.insert(0, root)
import pinfold.imports
pinfold.imports.narrow()
from {module} import main
main(*sys.argv[1:])
"""


def command_for(module: str, *arguments: str) -> list[str]:
    """It runs this copy's `module.main`, and imports nothing from the current folder or PYTHONPATH."""
    root = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    return [sys.executable, "-E", "-P", "-c", _BOOT.format(module=module), root, *arguments]
