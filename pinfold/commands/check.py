"""`pinfold check`: the verdict on a host, path or command, without running anything."""

import argparse
import os

from fsguard.verdict import STRICTNESS
from pinfold.cli import CommandParser, complain
from pinfold.config import options
from pinfold.config.load import preview
from pinfold.config.queries import verdict_on
from pinfold.escape import printable

STATUS = {"allow": 0, "deny": 1, "ask": 3}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_policy_arguments(parser)
    parser.add_argument("kind", choices=("host", "read", "write", "exec"))
    parser.add_argument(
        "targets", metavar="TARGET", nargs=argparse.REMAINDER, help="hosts, paths, or one command line"
    )
    parser.epilog = "Exits 1 if a target is denied, else 3 if one would be asked about, else 0."


def read_targets(arguments: argparse.Namespace) -> list[list[str]]:
    """Options may follow the kind too. After a program's name they are the program's."""
    parser = CommandParser(prog=f"pinfold check {arguments.kind}", allow_abbrev=False)
    options.add_policy_arguments(parser)
    is_command = arguments.kind == "exec"
    parser.add_argument("words", metavar="TARGET", nargs=argparse.REMAINDER if is_command else "+")
    words: list[str] = parser.parse_args(arguments.targets, arguments).words
    words = words[1:] if words[:1] == ["--"] else words
    if not words or not all(words[:1] if is_command else words):
        parser.error("name what to check")
    return [words] if is_command else [[word] for word in words]


def main(arguments: argparse.Namespace) -> int:
    targets = read_targets(arguments)
    settings = preview(options.from_arguments(arguments), os.environ, os.getcwd())
    for note in settings.notes:
        complain(note)
    answers = [verdict_on(settings, arguments.kind, words, os.getcwd()) for words in targets]
    for target, verdict in answers:
        reason = f": {verdict.reason}" if verdict.reason else ""
        print(printable(f"{verdict.action:<5} {target}  by `{verdict.rule}` ({verdict.source}){reason}"))
    return STATUS[max((verdict.action for _, verdict in answers), key=STRICTNESS.__getitem__)]
