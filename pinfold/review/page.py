"""The data for the top of the log's page: what needs attention, and what the run changed."""

import os
from typing import Any

from pinfold import places
from pinfold.escape import printable
from pinfold.log.redaction import mask_likely_secrets
from pinfold.policy.settings import Settings
from pinfold.review import runs, summary, wording
from pinfold.review.items import Difference, Review
from pinfold.undo.journals import shown

MOST_FILES, MOST_DIFFS, MOST_LINES = 2000, 200, 400


def _for_others(path: str, lines: list[str]) -> list[str]:
    """A page gets passed on, and may lie where a sandbox reads it. So files that may be masked stay out."""
    if os.path.basename(path).startswith(".env") or "/.git/" in f"/{path}":
        return ["its lines may hold credentials, and are left out of this page"]
    more = [f"and {len(lines) - MOST_LINES:,} more lines"] * (len(lines) > MOST_LINES)
    return [
        *(mask_likely_secrets(line[:2000]) + "[...]" * (len(line) > 2000) for line in lines[:MOST_LINES]),
        *more,
    ]


def _changes(run: runs.Run, workspace: str) -> dict[str, Any]:
    """The page's list of the files that a run changed, with the diffs of the first few."""
    changes = [
        it for it in run.changes if summary.is_of_a_file(it) and not summary.is_gits(it.path, workspace)
    ]
    changes.sort(key=lambda it: ("deleted", "changed", "added").index(summary.kind_of(it)))
    files = []
    for number, change in enumerate(changes[:MOST_FILES]):
        path, lines = shown(change.path, workspace), ["`pinfold diff` shows its lines"]
        try:
            if number < MOST_DIFFS:
                old, new = run.old(change), run.new(change)
                is_binary = any(side and b"\0" in side.data for side in (old, new))
                lines = (
                    ["a binary file"] if is_binary else list(wording.diff_lines(Difference(path, old, new)))
                )
        except OSError:
            lines = ["it has changed since, or was not kept"]
        files.append(
            {"kind": summary.kind_of(change), "subject": printable(path), "diff": _for_others(path, lines)}
        )
    return {
        "title": run.title,
        "counts": summary.counts(run.changes, workspace)[0],
        "undo": f"pinfold undo {run.flag}".rstrip(),
        "files": files,
        "omitted": len(changes) - len(files),
    }


def sections(settings: Settings, environ: places.Environ, log_id: str | None) -> dict[str, Any]:
    """The changes are those of the run with this log, or else of the last run that had any."""
    waiting = [
        {**wording.fields(it), "diff": _for_others(it.subject, wording.body(it))}
        for it in Review(settings, environ).files()[:MOST_DIFFS]
    ]
    last = runs.ended(environ, settings.workspace, log_id)[-1:]
    return {"waiting": waiting, "changes": _changes(last[0], settings.workspace) if last else None}
