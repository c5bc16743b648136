"""`pinfold approve`: answer the questions of runs under way."""

import argparse
import json
import os
import select
import sys
import termios
import time
from typing import Any

from pinfold.errors import PinfoldError
from pinfold.escape import printable
from pinfold.run import control
from pinfold.run.approval import presence
from pinfold.run.approval.wording import CHOICE_KEYS, choice_labels

POLL_SECONDS = 0.25
Listed = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", nargs="?", metavar="ID", help="the question to answer, as --list shows it")
    parser.add_argument("--list", action="store_true", help="show the questions that wait, and exit")
    parser.add_argument("--json", action="store_true", help="with --list: one JSON object a line")
    choices = parser.add_mutually_exclusive_group()
    for choice, label in choice_labels("what the question says").items():
        choices.add_argument(f"--{choice}", dest="choice", action="store_const", const=choice, help=label)


def main(arguments: argparse.Namespace) -> int:
    if (arguments.id is None) != (arguments.choice is None) or (arguments.id and arguments.list):
        options = "|".join(f"--{choice}" for choice in CHOICE_KEYS)
        raise PinfoldError(f"give both a question and an answer: `pinfold approve ID {options}`.")
    if arguments.json and not arguments.list:
        raise PinfoldError("--json goes with --list.")
    desk = Desk()
    if arguments.list:
        for question in desk.questions():
            print(json.dumps(question) if arguments.json else render(question))
    elif arguments.id is None:
        converse(desk)
    elif not desk.answer(arguments.id, arguments.choice):
        raise PinfoldError(
            f"no question {arguments.id} is waiting: it may have timed out. See `pinfold approve --list`.", 1
        )
    return 0


class Desk:
    """Lists and answers the questions of all of the user's runs.

    A run that does not respond is reported once, and does not hide the others.
    """

    def __init__(self) -> None:
        self._reported: set[str] = set()

    def questions(self) -> list[Listed]:
        return [
            {**question, "run": reply.run, "workspace": reply.workspace}
            for reply in self._usable(control.ask_runs(os.environ, "questions", seconds=1))
            for question in reply.result
        ]

    def answer(self, identifier: str, choice: str) -> bool:
        replies = self._usable(control.ask_runs(os.environ, "answer", id=identifier, choice=choice))
        for reply in replies:
            if reply.result:
                print(f"pinfold: {printable(reply.result)}", file=sys.stderr)
        return any(reply.result is not None for reply in replies)

    def _usable(self, replies: list[control.ControlReply]) -> list[control.ControlReply]:
        for reply in replies:
            if reply.error and reply.run not in self._reported:
                self._reported.add(reply.run)
                print(printable(f"pinfold: run {reply.run}: {reply.error}"), file=sys.stderr)
        return [reply for reply in replies if not reply.error]


def render(question: Listed) -> str:
    lines = [f"{question['id']}  {question['text']}"]
    lines += [f"    {detail}" for detail in (f"workspace: {question['workspace']}", *question["details"])]
    return "\n".join(map(printable, lines))


def converse(desk: Desk) -> None:
    if not sys.stdin.isatty():
        raise PinfoldError(
            "`pinfold approve` needs a terminal. A script uses `--list --json`, then `approve ID --once`."
        )
    presence.attend(os.environ)
    print("Waiting for questions. Ctrl-C ends this.", flush=True)
    try:
        while True:
            if questions := desk.questions():
                put(desk, questions[0])
            else:
                time.sleep(POLL_SECONDS)
    except EOFError:
        print()


def put(desk: Desk, question: Listed) -> None:
    termios.tcflush(sys.stdin, termios.TCIFLUSH)  # What was typed before the question is no answer to it.
    print(f"\n{render(question)}\n")
    for name, label in choice_labels(question["covers"]).items():
        print(f"  {CHOICE_KEYS[name]}  {label}")
    choice = read_choice(
        desk, question["id"], {it: CHOICE_KEYS[it] for it in choice_labels(question["covers"])}
    )
    if choice and desk.answer(question["id"], choice):
        print(f"Answered: {choice}.", flush=True)
    else:
        print("\nThat question has timed out, or was answered elsewhere.", flush=True)
        time.sleep(1)  # An answer that was on its way must not land on the next question.


def read_choice(desk: Desk, identifier: str, keys: dict[str, str]) -> str | None:
    print("> ", end="", flush=True)
    while any(question["id"] == identifier for question in desk.questions()):
        if not select.select([sys.stdin], [], [], POLL_SECONDS)[0]:
            continue
        line = os.read(sys.stdin.fileno(), 4096)
        if not line:
            raise EOFError
        for choice, key in keys.items():
            if os.fsdecode(line).strip().lower() in (key, choice):
                return choice
        print(f"Type one of {', '.join(keys.values())}.\n> ", end="", flush=True)
    return None
