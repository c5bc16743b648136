"""The points at which the gate's calls tell the journal what they are about to do."""

import contextlib
from collections.abc import Callable, Iterable, Sequence

from fsguard.linux.gate.call import TrappedCall
from fsguard.linux.gate.resolver import Place

Guard = contextlib.AbstractContextManager[None]
# The arguments of the C core's `core_set_journal`: its numbers, its marks and its tags.
ForCore = tuple[Sequence[int], Sequence[bytes], Sequence[bytes]]


class JournalHooks:
    """The journal's interface to the gate's calls. This base keeps nothing, as when undo is switched off.

    calls/journal.py has the journal itself. A method that takes the call refuses it if what it would destroy
    cannot be kept. It is one of the gate's chores too.
    """

    # Called when `is_free` may have become false for a folder.
    narrowed: Callable[[], None]

    def __bool__(self) -> bool:
        return False

    def review(self) -> None:
        """Finds out which files the tree has finished writing."""

    def finish(self) -> None:
        """After the run's last call."""

    def for_core(self) -> ForCore | None:
        """None until there is a journal on disk."""
        return None

    def is_free(self, folder: bytes) -> bool:
        """Whether nothing beneath this folder is older than the run, or all of it is left out."""
        return True

    def is_fresh(self, folder: bytes) -> bool:
        """Whether the folder is free and not left out, so that only the tree's own files change unkept."""
        return False

    def own(self, inodes: Iterable[int]) -> None:
        """After the C core has made or changed these files."""

    def added(self, paths: Iterable[bytes], ahead: int) -> None:
        """After the C core has recorded and made these files, whose clock was so many nanoseconds ahead."""

    def knows(self, place: Place) -> bool:
        """Whether this file is the tree's own, or has been recorded and not yet kept."""
        return False

    def adding(self, place: Place) -> None:
        """Before something is made at a vacant place."""

    def linking(self, call: TrappedCall, source: Place) -> None:
        """Before a file gets a further name."""

    def made(self, place: Place) -> None:
        """After a call that may have left another file at this place."""

    def made_folder(self, place: Place) -> None:
        """After a `mkdir`."""

    def changing(
        self, call: TrappedCall, place: Place, names: Sequence[bytes] = (), copy: bool = True
    ) -> None:
        """Before a change in place, which needs no `copy` if it is of the mode or the owner.

        `names` are all those of a file that has several.
        """

    def replacing(self, call: TrappedCall, place: Place) -> Guard:
        """Around a call that removes or replaces the name."""
        return contextlib.nullcontext()

    def renaming(self, call: TrappedCall, source: Place, place: Place, exchange: bool) -> Guard:
        """Around a rename."""
        return contextlib.nullcontext()
