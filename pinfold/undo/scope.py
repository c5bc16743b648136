"""Which paths a snapshot covers: all but the folders that a tool rebuilds.

A snapshot keeps its scope, and later comparisons use that. Otherwise a run could hide a folder by tagging it,
or have `undo` remove one by dropping its tag.
"""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from fsguard.journal import REBUILT_NAMES, REBUILT_TAGS, is_tagged
from pinfold.undo.entries import lineage
from pinfold.undo.ignores import IgnoreRules, is_ignored

_TAGS = frozenset(map(os.fsdecode, REBUILT_TAGS))


class Scope(NamedTuple):
    """What a snapshot has left out, and what it has besides the workspace.

    `include` has patterns for paths that are covered in any case. `rebuilt` lists the tagged folders that
    were left out. `outside` has the git folder, if that lies elsewhere, and `granted` the other writable
    paths outside the workspace. `uncovered` says why each further one was left out. All three are absolute.

    In version 1, `rebuilt` is None, and `.git` and all that git ignored were left out. `rules` has the ignore
    lines of each folder, by its path with a final slash. At each of `checkouts`, the rules from above end.
    """

    include: list[str]
    rules: dict[str, list[str]]
    checkouts: list[str]
    rebuilt: list[str] | None = None
    outside: Sequence[str] = ()
    granted: Sequence[str] = ()
    uncovered: Mapping[str, str] = {}


class Standing(NamedTuple):
    """What a folder's place in a scope means for its contents.

    `settled` is the verdict on all beneath it, if there is one.
    """

    stack: tuple[IgnoreRules, ...] = ()
    settled: bool | None = None


class Sieve:
    """Applies a scope, and adds the tagged folders that it meets to its own `scope`.

    The paths in `wanted` were covered before, so no tag exempts them.
    """

    def __init__(self, scope: Scope, wanted: Iterable[str]) -> None:
        self.scope = scope if scope.rebuilt is None else scope._replace(rebuilt=list(scope.rebuilt))
        self._wanted, self._rebuilt = set(wanted), set(scope.rebuilt or ())
        self._include = IgnoreRules("", scope.include) if scope.include else None
        # So that a file can be named inside a folder that is left out.
        self._on_the_way = {it for pattern in scope.include for it in lineage(pattern.strip("/"))}

    def enter(self, prefix: str, standing: Standing) -> Standing:
        stack = () if prefix in self.scope.checkouts else standing.stack
        if lines := self.scope.rules.get(prefix):
            stack = (IgnoreRules(prefix, lines), *stack)
        return standing._replace(stack=stack)

    def judge(
        self, path: str, listing: Callable[[], Collection[str]] | None, standing: Standing
    ) -> Standing | None:
        """None for a path that is left out. Only a folder has a `listing`."""
        is_folder, is_old = listing is not None, self.scope.rebuilt is None
        if os.path.basename(path) == ".git":
            return Standing(settled=True) if not is_old or ".git" in self.scope.include else None
        if standing.settled or (self._include and self._include.match(path, is_folder)):
            return Standing(settled=True)
        if not is_folder and path in self._wanted:
            return standing
        if standing.settled is None and not (
            is_ignored(standing.stack, path, is_folder) if is_old else self._is_rebuilt(path, listing)
        ):
            return standing
        return Standing(settled=False) if path in (self._wanted if is_old else self._on_the_way) else None

    def _is_rebuilt(self, path: str, listing: Callable[[], Collection[str]] | None) -> bool:
        if not listing:
            return False
        if path in self._rebuilt or os.fsencode(os.path.basename(path)) in REBUILT_NAMES:
            return True
        if path in self._wanted:
            return False
        names = listing()
        if is_rebuilt := not _TAGS.isdisjoint(names) and is_tagged(list(map(os.fsencode, names))):
            assert self.scope.rebuilt is not None
            self.scope.rebuilt.append(path)
        return is_rebuilt
