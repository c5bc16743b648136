"""`pinfold run`."""

import argparse
import contextlib
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

from fsguard.wall import WallError
from pinfold.cli import complain
from pinfold.config import options
from pinfold.config.load import load_settings
from pinfold.config.settings import Settings
from pinfold.errors import EXIT_FAILURE, PinfoldError
from pinfold.run import job, walls
from pinfold.run.session import PolicySource, Session, can_ask

if TYPE_CHECKING:
    from pinfold.terminal.private import PrivateTerminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "pinfold run [options] [--] PROGRAM [ARGUMENT...]"
    options.add_policy_arguments(parser)
    parser.add_argument("--task", default="", metavar="ID", help="put this id on each of the run's records")
    parser.add_argument("-q", "--quiet", action="store_true", help="print no notes, and no summary of blocks")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the program and its arguments")


def policy_source(chosen: options.Options, cwd: str) -> PolicySource:
    def save(action: str, kind: str, rule: str) -> None:
        from pinfold.config import edit

        edit.save_answer(chosen, os.environ, cwd, action, kind, rule)

    return PolicySource(lambda: load_settings(chosen, os.environ, cwd, ask=False), save)


def private_terminal(settings: Settings) -> "PrivateTerminal | None":
    """The command keeps the caller's terminal, unless pinfold needs one that it cannot reach."""
    if not can_ask(settings) and walls.shares_terminal_safely():
        return None
    from pinfold.terminal.private import open_private_terminal

    return open_private_terminal()


def run(command: Sequence[str], arguments: argparse.Namespace) -> NoReturn:
    chosen, cwd = options.from_arguments(arguments), os.getcwd()
    settings = load_settings(chosen, os.environ, cwd)
    for note in () if arguments.quiet else settings.notes:
        complain(note)
    private = private_terminal(settings)
    session = Session(
        settings,
        policy_source(chosen, cwd),
        os.environ,
        task=arguments.task,
        terminal=job.terminal_name(private),
    )
    running, failure = job.Job(session, private), None
    try:
        status = running.run(command)
    except (PinfoldError, WallError) as error:
        status, failure = getattr(error, "status", EXIT_FAILURE), str(error)
    finally:
        session.close()
        private.close() if private else running.take_back_terminal()
    # After a hang-up there is nowhere to write, and the status must still be the command's.
    with contextlib.suppress(OSError):
        report(session, failure, arguments.quiet)
    # The proxy's thread may be in the middle of an import, and nothing is left to clean up.
    os._exit(status)


def report(session: Session, failure: str | None, quiet: bool) -> None:
    for problem in filter(None, [failure, *session.problems]):
        complain(problem)
    if session.log.failure or (session.last_denial and not quiet):
        from pinfold.log.summary import summarise

        print(summarise(session.log).rstrip("\n"), file=sys.stderr, flush=True)


def main(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise PinfoldError("there is no program to run. Give one, as in `pinfold run -- bash`.")
    job.open_missing_streams()
    try:
        run(command, arguments)
    except WallError as error:
        raise PinfoldError(str(error)) from None
