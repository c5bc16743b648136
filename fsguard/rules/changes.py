"""Decisions on changes that involve more than one name's verdict: new folders, links and moves."""

import re
from collections.abc import Callable, Iterable

from fsguard.rules.paths import Access, FilePolicy, Position
from fsguard.rules.verdict import Verdict

# The names in a folder, each with whether it is a folder and whether it is a symbolic link.
Listing = Callable[[bytes], Iterable[tuple[bytes, bool, bool]]]
PathVerdict = tuple[Access, bytes, Verdict]

_VETTED_AWAY = Verdict("allow", "vetted name", "built-in", cause="built-in")
# Editors and agents save a file under such a name first. No tool loads one, and the rename is judged.
_BEFORE_SAVING = rb"(?:\.tmp(?:\.[0-9a-f.]+)?|~|\.sw[n-px]|/(?:sed|XX)[0-9A-Za-z]{6})\Z"


def write_verdict(files: FilePolicy, path: bytes, is_folder: bool = False) -> Verdict:
    """As `decide`, but open where a vetted rule has nothing to check, as in a `.git` that is a folder."""
    verdict = files.decide("write", path)
    if verdict.vetting and verdict.vetting.format == ("git-link" if is_folder else "any"):
        return _VETTED_AWAY
    if verdict.vetting and verdict.vetting.format == "held" and not is_folder:
        return _VETTED_AWAY if re.search(_BEFORE_SAVING, path) else verdict
    # A virtual environment may be called `.env`.
    return _VETTED_AWAY if is_folder and verdict.vetting and verdict.vetting.format == "dotenv" else verdict


def new_folder_verdict(files: FilePolicy, path: bytes) -> Verdict:
    """A writable path that does not exist yet can be made together with the folders above it."""
    verdict = write_verdict(files, path, is_folder=True)
    if verdict == files.defaults["write"]:
        return files.grant_beneath(path) or verdict
    return verdict


def detour_verdict(files: FilePolicy, path: bytes, is_exempt: bool = False) -> Verdict | None:
    """The refusal, if any, of a symbolic link at this name, or of a folder moved to or from it."""
    if verdict := files.refusal_beneath(path, is_exempt):
        reason = "a link or a moved folder here would carry names into, or out of, this rule"
        return Verdict("deny", verdict.rule, verdict.source, reason, cause=verdict.cause)
    return None


def leads_to_a_like_sibling(files: FilePolicy, link: bytes, target: bytes) -> bool:
    """Whether a symbolic link names a sibling that the rules cannot tell from it, and so is no detour.

    Git makes such a link in each new repository, to learn whether links work there.
    """
    if b"/" in target or target in (b".", b".."):
        return False
    return files.locate(link) == files.locate(link.rpartition(b"/")[0] + b"/" + target)


def moved_contents(
    files: FilePolicy, source: bytes, destination: bytes, listing: Listing
) -> PathVerdict | None:
    """The first name in a folder that the folder's move would carry into, or out of, a rule.

    The folder is read only as deep as the rules can tell its two places apart, which is seldom at all.
    Projects' settings may move with their project.
    """
    waiting: list[tuple[bytes, Position, Position]] = [(b"", files.locate(source), files.locate(destination))]
    while waiting:
        inner, here, there = waiting.pop()
        if here.pending == there.pending:
            continue
        for name, is_folder, is_link in listing(source + inner):
            path = inner + b"/" + name
            before, after = files.step(here, name), files.step(there, name)
            sides: list[PathVerdict] = [
                ("read", source + path, before.verdicts["read"]),
                ("write", source + path, before.verdicts["write"]),
                ("write", destination + path, after.verdicts["write"]),
            ]
            unchanged = before.verdicts["write"] == after.verdicts["write"]
            for access, target, verdict in sides[:1] if unchanged else sides:
                is_closed = verdict.action != "allow" and not verdict.is_project_setting
                if is_closed and (access == "write" or verdict != after.verdicts["read"]):
                    return access, target, verdict._replace(action="deny", vetting=None)
            if is_link and (detour := detour_verdict(files, destination + path, is_exempt=True)):
                return "write", destination + path, detour
            if is_folder:
                waiting.append((path, before, after))
    return None
