"""`pinfold log`: what this workspace's runs were refused, and what they were allowed."""

import argparse
import os
import re
import shutil
import sys
import time
from datetime import datetime
from typing import Any

from pinfold import places
from pinfold.atomic import write_atomically
from pinfold.colour import Painter
from pinfold.errors import PinfoldError
from pinfold.escape import printable
from pinfold.log.groups import Groups
from pinfold.log.reader import LogReader, Selection
from pinfold.log.record import timestamp
from pinfold.log.retention import SUFFIX, denials_file, log_files
from pinfold.phrases import counted
from pinfold.policy.discovery import find_workspace
from pinfold.policy.options import Options
from pinfold.reports import page
from pinfold.reports.listing import listing
from pinfold.reports.table import table

MOST_GROUPS = 2000
POLL_SECONDS = 0.2
UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--all", action="store_true", help="add what was allowed")
    parser.add_argument("--follow", "-f", action="store_true", help="go on showing records as they come")
    parser.add_argument("--run", metavar="ID", help="one run, of any workspace; `last` is this one's latest")
    parser.add_argument("--task", metavar="NAME", help="only the records of one task")
    parser.add_argument("--since", metavar="WHEN", help="an age such as 10m, 2h or 3d, or a date and time")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print the records, one a line")
    form.add_argument("--html", metavar="FILE", help="write one page of all that was blocked and allowed")


def parse_since(text: str, now: float) -> str:
    try:
        if age := re.fullmatch(r"(\d+(?:\.\d+)?)([smhd])", text):
            return timestamp(max(now - float(age[1]) * UNIT_SECONDS[age[2]], 0))
        return timestamp(max(datetime.fromisoformat(text).timestamp(), 0))
    except (ValueError, OverflowError):
        raise PinfoldError(
            f"--since {text} is not a time. Give an age (30s, 10m, 2h, 3d) or a date (2030-01-31T09:00)."
        ) from None


def find_run(run: str, own_files: list[str]) -> list[str]:
    """The log of the run with this id, in any workspace, as a list of one."""
    if run == "last":
        return own_files[-1:]
    folder = places.logs_folder(os.environ)
    keys = os.listdir(folder) if os.path.isdir(folder) else []
    candidates = [os.path.join(folder, key, run + SUFFIX) for key in keys]
    if found := [path for path in candidates if os.path.isfile(path) or os.path.isfile(denials_file(path))]:
        return found
    recent = ", ".join(os.path.basename(path).removesuffix(SUFFIX) for path in own_files[-3:])
    raise PinfoldError(
        f"there is no log of a run {run}." + (f" The latest here: {recent}." if recent else "")
    )


def main(arguments: argparse.Namespace) -> int:
    if arguments.html and arguments.follow:
        raise PinfoldError("--html writes its page once, so it does not go with --follow.")
    workspace = find_workspace(os.getcwd())
    folder = places.log_folder(os.environ, workspace)
    files = find_run(arguments.run, log_files(folder)) if arguments.run else log_files(folder)
    since = parse_since(arguments.since, time.time()) if arguments.since else ""
    reader = LogReader(Selection(arguments.all or bool(arguments.html), arguments.task, since))
    show = show_lines if arguments.json else show_groups
    if arguments.html:
        records = (record for record, _ in reader.read(files))
        write_page(arguments.html, page.render(workspace, records, **sections(folder, files, arguments)))
    elif not show(reader, files) and not arguments.json:
        nothing = "Nothing matches" if arguments.all or since or arguments.task else "No block is recorded"
        note(f"{nothing} in {counted(len(files), 'logged run')} of {workspace}.")
        if files and sys.platform == "linux":
            note(
                "A refused read may have no record: `pinfold check read PATH` tells whether a path is closed."
            )
    if reader.damaged:
        note(f"pinfold: skipped {counted(reader.damaged, 'damaged line')}.")
    while arguments.follow:
        sys.stdout.flush()
        time.sleep(POLL_SECONDS)
        show(reader, files if arguments.run else log_files(folder))
    return 0


def sections(folder: str, files: list[str], arguments: argparse.Namespace) -> dict[str, Any]:
    """What the page shows of files. Those of another workspace's run are for a page that is written there."""
    from pinfold.loading import preview
    from pinfold.review.page import sections

    if arguments.run and not all(os.path.dirname(file) == folder for file in files):
        return {}
    log_id = os.path.basename(files[0]).removesuffix(SUFFIX) if arguments.run and files else None
    try:
        return sections(preview(Options(), os.environ, os.getcwd()), os.environ, log_id)
    except PinfoldError as error:
        note(f"pinfold: the page lacks the changes to files: {error}")
        return {}


def write_page(path: str, page: str) -> None:
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            raise PinfoldError(f"--html needs the name of an ordinary file, which {path} is not.")
        write_atomically(path, page.encode(), 0o600)
    except OSError as error:
        raise PinfoldError(f"cannot write {path}: {error.strerror}.") from None


def note(text: str) -> None:
    print(printable(text), file=sys.stderr)


def show_lines(reader: LogReader, files: list[str]) -> bool:
    shown = False
    for _, line in reader.read(files):
        sys.stdout.buffer.write(line)
        shown = True
    return shown


def show_groups(reader: LogReader, files: list[str]) -> bool:
    groups = Groups(MOST_GROUPS)
    for record in reader.read_merged(files):
        groups.add(record)
    lines = listing(groups)
    if sys.stdout.isatty():
        folders = (find_workspace(os.getcwd()), os.path.realpath(os.environ.get("HOME", "/")))
        lines = table(groups, *folders, Painter(sys.stdout), shutil.get_terminal_size().columns)
    for line in lines:
        print(line)
    return bool(groups.all())
