"""Picks the wall for this machine. Only that platform's code is imported."""

import sys

from fsguard.policy import Policy
from fsguard.wall import Wall, WallError


def shares_terminal_safely() -> bool:
    """Whether a command can stay in its caller's process group without being able to signal it."""
    if sys.platform != "linux":
        return True
    from fsguard.linux import features

    return features.probe().scopes


def open_wall(policy: Policy, terminal: str | None) -> Wall:
    if sys.platform != "linux":
        raise WallError(f"there is no sandbox for {sys.platform}. Use Linux.")
    from fsguard.linux.wall import NamespaceWall

    return NamespaceWall(policy, terminal)
