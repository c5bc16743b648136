"""Which of the user's files may be read or changed on an agent's behalf."""

import os
from collections.abc import Collection
from typing import Literal

from fsguard.rules.paths import FilePolicy
from pinfold.policy.patterns import PatternResolver, literal
from pinfold.policy.site import within

_RESTRICTIONS = ("deny_read", "deny_write", "ask_read", "ask_write")


class PresetReach:
    """Says which of the user's files pinfold may read or change on an agent's behalf.

    A preset reaches past the baseline, which hides its agent's files, but not past a person's rule. `points`
    are the names in the private home at which the wall shows something of the host's.
    """

    def __init__(self, files: FilePolicy, workspace: str, points: Collection[str]) -> None:
        self._files, self.points = files, points
        written = [rule for rule in files.rules if not rule.builtin and rule.kind in _RESTRICTIONS]
        self._written = FilePolicy("permissive", os.fsencode(workspace), written) if written else None

    def allows(self, access: Literal["read", "write"], path: str) -> bool:
        return not self._written or self._written.decide(access, os.fsencode(path)).action == "allow"

    def tree_reads(self, path: str) -> bool:
        return self._files.decide("read", os.fsencode(path)).action == "allow"

    def resolve(self, path: str) -> str | None:
        """The real path. None if a link that a sandbox could have made leads to what it cannot read."""
        real, files = os.path.realpath(path), self._files
        if real == path or files.decide("read", os.fsencode(real)).action == "allow":
            return real
        links = PatternResolver({}).trace(literal(path)).links
        return real if all(files.decide("write", link).action == "deny" for link in links) else None

    def is_shown(self, inner: str) -> bool:
        return any(within(f"/{inner}", f"/{point}") for point in self.points)
