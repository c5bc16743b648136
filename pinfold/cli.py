"""Picks the subcommand and turns failures into messages. Only the chosen command's module is imported."""

import argparse
import functools
import gc
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from pinfold import __version__, imports
from pinfold.errors import EXIT_FAILURE, PinfoldError
from pinfold.escape import printable

COMMANDS = {
    "run": "run a command, and all that it starts, in the sandbox",
    "init": "write and trust a sandbox.toml for this repository",
    "trust": "review what the repository's policy widens, and approve it",
    "log": "show what was blocked",
    "allow": "allow a host, path, program or socket, in runs under way too",
    "check": "give the verdict on a host, path or command, and its rule",
    "policy": "show the effective policy and where each rule comes from",
    "approve": "answer the questions of runs under way",
    "diff": "show what has changed since a run's snapshot",
    "undo": "put the workspace back as a snapshot has it",
    "doctor": "prove what this machine can enforce",
    "storage": "show or clear the logs, caches and snapshots that pinfold keeps",
    "proxy": "serve the proxy and the DNS responder alone",
    "completion": "print the completion script for a shell",
}


class CommandParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # argparse would exit 2, which `run` could not tell from the child's own status.
        raise PinfoldError(f"{message}. See `{self.prog} --help`.")


def overview() -> str:
    rows = "\n".join(f"  {name:<12}{summary}" for name, summary in COMMANDS.items())
    return (
        "usage: pinfold COMMAND [options]\n       pinfold -- PROGRAM [ARGUMENT...]\n\n"
        f"commands:\n{rows}\n\n`pinfold COMMAND --help` lists a command's options."
    )


def dispatch(words: Sequence[str]) -> int:
    if not words or words[0] in ("-h", "--help"):
        print(overview())
        return 0
    if words[0] in ("-V", "--version"):
        print(f"pinfold {__version__}")
        return 0
    name, rest = ("run", words) if words[0].startswith("-") else (words[0], words[1:])
    if name not in COMMANDS:
        raise PinfoldError(
            f"there is no command `{name}`. To sandbox a program: `pinfold run -- {name}`. "
            "`pinfold --help` lists the commands."
        )
    if name == "run":
        gc.disable()  # Start-up makes no garbage worth a search. The launch switches it on again.
        vars(argparse)["_"] = str  # Nor are there translations, which gettext takes 3 ms to find out.
    command = importlib.import_module(f"pinfold.commands.{name}")
    # Finding the terminal's width would import shutil, and three compression libraries with it.
    formatter = functools.partial(argparse.HelpFormatter, width=100)
    parser = CommandParser(
        prog=f"pinfold {name}", description=COMMANDS[name], allow_abbrev=False, formatter_class=formatter
    )
    command.add_arguments(parser)
    status: int = command.main(parser.parse_args(rest))
    sys.stdout.flush()
    return status


def complain(message: str) -> None:
    print("pinfold:", "\n".join(map(printable, message.split("\n"))), file=sys.stderr)


def main() -> int:
    imports.narrow()
    try:
        return dispatch(sys.argv[1:])
    except PinfoldError as error:
        complain(str(error))
        return error.status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The interpreter flushes stdout once more as it exits, and would report that failure too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        complain(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        return EXIT_FAILURE
