"""Picks the subcommand and turns failures into messages. Only the chosen command's module is imported."""

import gc
import importlib
import os
import signal
import sys

from pinfold import __version__, imports
from pinfold.cli.commands import COMMANDS
from pinfold.cli.output import complain
from pinfold.errors import EXIT_FAILURE, PinfoldError


def overview() -> str:
    rows = "\n".join(f"  {name:<12}{summary}" for name, summary in COMMANDS.items())
    return (
        "usage: pinfold COMMAND [options]\n       pinfold -- PROGRAM [ARGUMENT...]\n\n"
        f"commands:\n{rows}\n\n`pinfold COMMAND --help` lists a command's options."
    )


def dispatch(words: list[str]) -> int:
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
        gc.disable()  # Until the command starts, nearly all that is made stays in use.
    command = importlib.import_module(f"pinfold.cli.commands.{name}")
    if name == "run" and rest[:1] == ["--"]:
        command.start(rest[1:])  # With no flags, there is nothing to parse.
    from pinfold.cli.parser import CommandParser

    parser = CommandParser(name, COMMANDS[name])
    command.add_arguments(parser)
    status: int = command.main(parser.parse_args(rest))
    sys.stdout.flush()
    return status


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
    except RuntimeError as error:  # Python has no narrower class for a thread that cannot start.
        complain(f"{error}. If you are short of processes, raise `ulimit -u`.")
        return EXIT_FAILURE
