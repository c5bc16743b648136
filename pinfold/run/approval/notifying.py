"""Shows a question on the desktop, with buttons: a notification on Linux, and a dialog on macOS.

The sandbox's text is only ever data here. If anything fails, the other ways to answer remain.
"""

import contextlib
import html
import os
import subprocess
import sys
from collections.abc import Callable, Mapping
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from fsguard.rules.policy import Policy
from pinfold.escape import printable
from pinfold.run.approval.broker import Question, is_unlisted

_LABELS = {"once": "Allow once", "session": "Allow for this run", "project": "Always allow", "deny": "No"}
# Desktops cut longer text short, and nobody should agree to what they cannot see.
_LONGEST_SENTENCE = 160
_POLL_SECONDS, _REPLY_SECONDS = 0.1, 5
_SERVICE = "org.freedesktop.Notifications"
_APPLESCRIPT = (
    "on run words_given",
    "button returned of (display dialog (item 2 of words_given) with title (item 1 of words_given) "
    "buttons (items 3 thru -1 of words_given))",
    "end run",
)


class Notice(NamedTuple):
    """A question as the desktop shows it.

    `buttons` maps each choice to its label. Desktops show three at most.
    """

    title: str
    body: str
    buttons: dict[str, str]


def notice_of(question: Question, workspace: str) -> Notice:
    record, title = question.record, printable(f"pinfold asks, in {os.path.basename(workspace)}")
    # A held change needs its diff, and a request that lifts a rule needs that rule.
    if len(question.text) > _LONGEST_SENTENCE or record.cause == "held" or _lifts_rule(question):
        body = (
            f"Answer on the run's terminal, or with `pinfold approve`.\n{question.text[:_LONGEST_SENTENCE]}"
        )
        return Notice(title, body, {"deny": _LABELS["deny"]})
    can_save = is_unlisted(record) and not record.final
    choices = ("session", "project", "deny") if can_save else ("once", "session", "deny")
    body = "\n".join([question.text, f"For this run, a yes covers {question.covers}.", *question.details[:3]])
    return Notice(title, body, {choice: _LABELS[choice] for choice in choices})


def _lifts_rule(question: Question) -> bool:
    return question.record.is_request and question.record.cause != "unlisted"


def tree_reaches(address: str, guard: Policy) -> bool:
    """Whether the tree can reach this bus, where it could pose as the desktop and answer for the user."""
    fields = (it.partition("=") for each in address.split(";") for it in each.partition(":")[2].split(","))
    paths = (os.path.realpath(unquote_to_bytes(value)) for name, _, value in fields if name == "path")
    return any(guard.decide_socket(path).action != "deny" for path in paths)


def show(notice: Notice, environ: Mapping[str, str], guard: Policy, waits: Callable[[], bool]) -> str | None:
    """The choice that was clicked, if one is while the question `waits`."""
    address = environ.get("DBUS_SESSION_BUS_ADDRESS", "")
    with contextlib.suppress(Exception):
        if address:
            return None if tree_reaches(address, guard) else _notify(notice, address, waits)
        if sys.platform == "darwin":
            return _display_dialog(notice, waits)
    return None


def _notify(notice: Notice, address: str, waits: Callable[[], bool]) -> str | None:
    """Shows a notification over D-Bus, and gives the button that was pressed, if any.

    By the Desktop Notifications Specification. Any program can send a signal, so its sender is checked.
    """
    from jeepney import DBusAddress, HeaderFields, MatchRule, message_bus, new_method_call
    from jeepney.io.blocking import open_dbus_connection
    from jeepney.wrappers import unwrap_msg

    service = DBusAddress("/org/freedesktop/Notifications", _SERVICE, _SERVICE)
    signals = {"type": "signal", "interface": _SERVICE}
    with open_dbus_connection(address) as bus, bus.filter(MatchRule(**signals), bufsize=64) as heard:
        bus.send_and_get_reply(message_bus.AddMatch(MatchRule(**signals)), timeout=_REPLY_SECONDS)
        reply = bus.send_and_get_reply(new_method_call(service, "GetCapabilities"), timeout=_REPLY_SECONDS)
        body = html.escape(notice.body, quote=False) if "body-markup" in unwrap_msg(reply)[0] else notice.body
        actions = [word for pair in notice.buttons.items() for word in pair]
        fields = ("pinfold", 0, "dialog-question", notice.title, body, actions, dict[str, object](), 0)
        call = new_method_call(service, "Notify", "susssasa{sv}i", fields)
        reply = bus.send_and_get_reply(call, timeout=_REPLY_SECONDS)
        shown = (reply.header.fields[HeaderFields.sender], *unwrap_msg(reply))
        choice = None
        while not choice and waits():
            with contextlib.suppress(TimeoutError):
                signal = bus.recv_until_filtered(heard, timeout=_POLL_SECONDS)
                if (signal.header.fields[HeaderFields.sender], *signal.body[:1]) != shown:
                    continue
                if (member := signal.header.fields[HeaderFields.member]) == "NotificationClosed":
                    return None
                if member == "ActionInvoked" and signal.body[1] in notice.buttons:
                    choice = signal.body[1]
        with contextlib.suppress(TimeoutError):
            bus.send_and_get_reply(new_method_call(service, "CloseNotification", "u", shown[1:]), timeout=1)
        return choice


def dialog_command(notice: Notice) -> list[str]:
    """The text is an argument, and no part of the script. No button is the default, so no key presses one."""
    script = [word for line in _APPLESCRIPT for word in ("-e", line)]
    return ["/usr/bin/osascript", *script, notice.title, notice.body, *reversed(notice.buttons.values())]


def _display_dialog(notice: Notice, waits: Callable[[], bool]) -> str | None:
    """A script's notification can have no buttons on macOS."""
    null = subprocess.DEVNULL
    with subprocess.Popen(dialog_command(notice), stdin=null, stdout=subprocess.PIPE, stderr=null) as dialog:
        while waits():
            with contextlib.suppress(subprocess.TimeoutExpired):
                label = dialog.communicate(timeout=_POLL_SECONDS)[0].decode().strip()
                return next((choice for choice, it in notice.buttons.items() if it == label), None)
        dialog.kill()
    return None
