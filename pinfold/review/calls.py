"""Tells what changed while one call of the API ran, from two looks at its sandbox's record."""

import os
import time

from fsguard.journal import LOG
from pinfold import places
from pinfold.held.store import HeldStore
from pinfold.policy.settings import Settings
from pinfold.review import later, runs, summary
from pinfold.undo import journals
from pinfold.undo.entries import Change, lineage

# Files are stamped by a clock that can lag this much, so a change within it may leave no trace.
_CLOCK_TICK_NANOSECONDS = 10**7


def _stamp(path: str) -> int:
    try:
        return os.lstat(path).st_ctime_ns
    except OSError:
        return 0


class ChangesSoFar:
    """The changes that a sandbox has made up to now. A later look can use it again while it `is_current`."""

    def __init__(self, settings: Settings, environ: places.Environ, has_snapshot: bool) -> None:
        plan, began = settings.guard.journal, time.time_ns() - _CLOCK_TICK_NANOSECONDS
        journal = plan and journals.read(os.fsdecode(plan.folder))
        self.run = runs.of(journal, has_snapshot, environ, settings.workspace)
        self.changes = {it.path: it for it in (self.run.changes if self.run else ())}
        # Any further change adds to the journal's log, or gives one of these a new stamp.
        paths = {*self.changes, *journal.recorded(), f"{journal.folder}/{LOG}"} if journal else set()
        folders = {it for above in set(map(os.path.dirname, paths)) for it in lineage(above)}
        stamps = {
            it: _stamp(it) for it in paths | folders.difference(lineage(os.path.dirname(settings.workspace)))
        }
        self._stamps = stamps if max(stamps.values(), default=began) < began else None

    def is_current(self) -> bool:
        return self._stamps is not None and all(_stamp(path) == it for path, it in self._stamps.items())


class WorkspaceLook:
    """All that the sandbox has changed, and had held, up to now."""

    def __init__(
        self,
        settings: Settings,
        environ: places.Environ,
        log_id: str,
        has_snapshot: bool,
        last: "WorkspaceLook | None",
    ) -> None:
        self._survey: ChangesSoFar = (
            last._survey
            if last and last._survey.is_current()
            else ChangesSoFar(settings, environ, has_snapshot)
        )
        self._files, self._run, self._changes = settings.guard.files, self._survey.run, self._survey.changes
        self._held = [it for it in HeldStore(environ, settings.workspace).changes() if it.run == log_id]

    def since(self, earlier: "WorkspaceLook | None") -> list[tuple[str, str, str]]:
        """The path of each file that differs, the kind of change, and why it will run later, if it will."""
        held = [(it.path, "held", it.reason) for it in self._held if not (earlier and it in earlier._held)]
        if earlier and earlier._survey is self._survey:
            return held
        found, made = [], self._run and later.made_folders(self._run, self._files)
        changes = earlier._changes if earlier else {}
        for path in sorted(self._changes.keys() | changes.keys()):
            before, after = changes.get(path), self._changes.get(path)
            first = (before or after or Change(path, None, None)).then
            then, now = before.now if before else first, after.now if after else first
            # Without the stamp, which a snapshot leaves empty for a new file.
            if (then and then[:5]) != (now and now[:5]) and summary.is_of_a_file(
                it := Change(path, then, now)
            ):
                runs_later = self._run and made and after and later.judge(self._run, after, self._files, made)
                found.append((path, summary.kind_of(it), runs_later.reason if runs_later else ""))
        return found + held
