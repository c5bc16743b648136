"""What may come next on a command line, read from the commands' own parsers so that it cannot go stale."""

import argparse
import importlib
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from pinfold.cli import COMMANDS
from pinfold.config.discovery import preset_names

PATH_PLACEHOLDERS = ("FILE", "PATH", "TARGET")


class Offer(NamedTuple):
    """With "command", the word at `start` is another program, which the shell completes as it would alone."""

    kind: Literal["words", "files", "command"]
    words: tuple[str, ...] = ()
    start: int = 0


def actions_of(name: str) -> list[argparse.Action]:
    parser = argparse.ArgumentParser()
    importlib.import_module(f"pinfold.commands.{name}").add_arguments(parser)
    return [action for action in parser._actions if action.help != argparse.SUPPRESS]


def values_of(action: argparse.Action, environ: Mapping[str, str]) -> Offer:
    if action.dest == "preset":
        return Offer("words", tuple(sorted(preset_names(environ))))
    if action.metavar in PATH_PLACEHOLDERS:
        return Offer("files")
    return Offer("words", tuple(map(str, action.choices or ())))


def candidates(before: Sequence[str], current: str, environ: Mapping[str, str]) -> Offer:
    if not before and not current.startswith("-"):
        return Offer("words", tuple(COMMANDS))
    name, first = (before[0], 1) if before and not before[0].startswith("-") else ("run", 0)
    if name not in COMMANDS:
        return Offer("words")
    actions = actions_of(name)
    options = {flag: action for action in actions for flag in action.option_strings}
    operands = [action for action in actions if not action.option_strings]
    awaited = None
    for index, word in enumerate(before[first:], first):
        if awaited:
            awaited = awaited if word == "=" else None  # bash makes three words of --mode=strict.
        elif name == "run" and (word == "--" or not word.startswith("-")):
            return Offer("command", start=index + (word == "--"))
        elif word in options:
            awaited = options[word] if options[word].nargs != 0 else None
        elif not word.startswith("-") and operands and operands[0].nargs in (None, "?"):
            del operands[0]
    if awaited:
        return values_of(awaited, environ)
    if current.startswith("-") or not operands:
        return Offer("words", tuple(options))
    return Offer("command", start=len(before)) if name == "run" else values_of(operands[0], environ)


def offer(words: Sequence[str], environ: Mapping[str, str]) -> Offer:
    """`words` follow `pinfold`. The last is the one being typed, and may be empty."""
    *before, current = words
    found = candidates(before, current, environ)
    # A user's preset can have any name, and bash would put it on the line unquoted.
    plain = (word for word in found.words if all(it.isalnum() or it in "-_.+" for it in word))
    return found._replace(words=tuple(word for word in plain if word.startswith(current)))
