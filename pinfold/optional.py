"""Starts the features that lie outside the core, for `run`, the API and `pinfold proxy` alike.

Each is imported only by a run whose policy or flags ask for it.
"""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from fsguard.rules.policy import JournalPlan
from pinfold import places
from pinfold.errors import PinfoldError
from pinfold.policy.options import Options
from pinfold.policy.settings import Settings

if TYPE_CHECKING:
    from pinfold.log.writer import RunLog
    from pinfold.review.calls import WorkspaceLook
    from pinfold.run.services import Export, Services
    from pinfold.undo.journals import Journal


def export_log(urls: Sequence[str], log: "RunLog", workspace: str, environ: Mapping[str, str]) -> "Export":
    from pinfold.reports import export

    export.require_sdk()
    return export.Exports(urls, log, workspace, environ)


def prepare_undo(
    settings: Settings,
    asked: bool,
    label: str,
    environ: Mapping[str, str],
    tell: Callable[[str], None],
    quiet: bool,
) -> Settings:
    """Gives the settings with the plan for the gate's journal. Where no gate keeps one, takes a snapshot.

    A run that has `asked` for undo gets a journal even if it changes nothing, so that it is the last run.
    """
    if not (asked or settings.snapshot):
        return settings
    if sys.platform != "linux":
        from pinfold.undo import history

        files = settings.guard.files
        history.take(settings.workspace, settings.snapshot_include, label, environ, tell, quiet, files)
        return settings
    folder = places.new_journal(environ, settings.workspace, began := time.time_ns())
    own = tuple(os.fsencode(os.path.realpath(it)) + b"/" for it in (settings.cache, settings.home.folder))
    plan = JournalPlan(os.fsencode(folder), began, os.fsencode(os.path.basename(label)[:60]), own)
    if asked:
        from pinfold.undo import journals

        journals.begin(plan)
    return settings._replace(guard=settings.guard._replace(journal=plan))


def takes_snapshot(settings: Settings, asked: bool) -> bool:
    return (asked or settings.snapshot) and sys.platform != "linux"


def conclude_snapshot(settings: Settings, asked: bool, environ: Mapping[str, str]) -> None:
    """For when the tree has ended. If this fails, an undo goes back to the whole snapshot."""
    if takes_snapshot(settings, asked):
        from pinfold.undo import history

        with contextlib.suppress(OSError, PinfoldError):
            history.note_ending(settings.workspace, environ, settings.guard)


def _has_journal(settings: Settings) -> bool:
    return bool(settings.guard.journal and os.path.isdir(settings.guard.journal.folder))


def conclude_undo(settings: Settings, asked: bool, log_id: str) -> "Journal | None":
    """For when the tree has ended. Gives the run's journal, if it has changed something."""
    if not (settings.guard.journal and _has_journal(settings)):
        return None
    from pinfold.review import runs
    from pinfold.undo import journals

    if it := journals.conclude(os.fsdecode(settings.guard.journal.folder), asked):
        runs.note_log(it, log_id)
    return it


def _may_have_held(settings: Settings, environ: Mapping[str, str]) -> bool:
    return os.path.isdir(places.held_folder(environ, settings.workspace))


def changes_summary(
    settings: Settings,
    asked: bool,
    environ: Mapping[str, str],
    services: "Services",
    journal: "Journal | None",
) -> list[str]:
    """The exit summary's messages about files."""
    if not (journal or takes_snapshot(settings, asked) or _may_have_held(settings, environ)):
        return []
    from pinfold.review import ending

    has_snapshot = takes_snapshot(settings, asked)
    return ending.remarks(
        settings.workspace, services.links, environ, services.log.run, journal, has_snapshot
    )


def look_at_changes(
    settings: Settings, asked: bool, environ: Mapping[str, str], log_id: str, last: "WorkspaceLook | None"
) -> "WorkspaceLook | None":
    """For the API, before and after a call. None while the sandbox has changed nothing."""
    if not (_has_journal(settings) or takes_snapshot(settings, asked) or _may_have_held(settings, environ)):
        return None
    from pinfold.review.calls import WorkspaceLook

    return WorkspaceLook(settings, environ, log_id, takes_snapshot(settings, asked), last)


def answer_saver(options: Options, environ: Mapping[str, str], cwd: str) -> Callable[[str, str, str], None]:
    def save(action: str, kind: str, rule: str) -> None:
        from pinfold.policy import edit

        edit.save_answer(options, environ, cwd, action, kind, rule)

    return save
