"""The part of Seatbelt's profile language that pinfold writes, as a tree. Only `render` makes text."""

import os
import re
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from fsguard.wall import WallError

_LONGEST_STRING = 1023
_CONTROL = re.compile(rb"[\x00-\x1f\x7f]")


class Filter(NamedTuple):
    """A condition, such as `(subpath "/tmp")` or `(require-all ...)`.

    Bytes are written as a quoted string. A `str` is a word of the language, and never a user's text.
    """

    name: str
    arguments: tuple["Filter | bytes | str | int", ...]


class Rule(NamedTuple):
    """An `allow` or `deny`, where any of its filters matches. With None for filters, it is a default."""

    action: Literal["allow", "deny"]
    operations: tuple[str, ...]
    filters: tuple[Filter, ...] | None


class Section(NamedTuple):
    """A titled group of a profile's rules."""

    title: str
    rules: Sequence[Rule]


def call(name: str, *arguments: Filter | bytes | str | int) -> Filter:
    return Filter(name, arguments)


def each(name: str, texts: Iterable[bytes]) -> list[Filter]:
    return [call(name, text) for text in texts]


def all_of(first: Filter, *more: Filter) -> Filter:
    return call("require-all", first, *more) if more else first


def any_of(first: Filter, *more: Filter) -> Filter:
    return call("require-any", *dict.fromkeys((first, *more))) if more else first


def unless(wanted: Filter, exceptions: Iterable[Filter]) -> Filter:
    return all_of(wanted, *(call("require-not", exception) for exception in dict.fromkeys(exceptions)))


def of_type(vnode_type: str) -> Filter:
    return call("vnode-type", vnode_type)


def allow(operations: str, filters: Iterable[Filter] | None = None) -> Rule:
    return Rule(
        "allow", tuple(operations.split()), None if filters is None else tuple(dict.fromkeys(filters))
    )


def deny(operations: str, filters: Iterable[Filter] | None = None) -> Rule:
    return allow(operations, filters)._replace(action="deny")


def _quoted(text: bytes) -> str:
    try:
        decoded = text.decode()
    except UnicodeDecodeError:
        problem = "is not UTF-8"
    else:
        if not _CONTROL.search(text) and len(text) <= _LONGEST_STRING:
            return '"' + decoded.replace("\\", "\\\\").replace('"', '\\"') + '"'
        problem = "holds a control character" if _CONTROL.search(text) else "is too long"
    raise WallError(
        f"a Seatbelt profile cannot hold {os.fsdecode(text[:200])!r}, which {problem}. "
        "Rename that path, or change the rule that names it."
    )


def _text(part: Filter | bytes | str | int) -> str:
    if isinstance(part, Filter):
        return f"({' '.join([part.name, *map(_text, part.arguments)])})"
    return _quoted(part) if isinstance(part, bytes) else str(part)


def _rule_text(rule: Rule, tag: bytes) -> str:
    message = f" (with message {_quoted(tag)})" if rule.action == "deny" else ""
    filters = [_text(it) for it in rule.filters or ()]
    gap = " " if len(filters) == 1 else "\n  "
    return f"({rule.action} {' '.join(rule.operations)}{message}{''.join(gap + it for it in filters)})"


def render(sections: Iterable[Section], tag: bytes) -> str:
    """One `begin` holds all the rules, so that a profile that is cut short does not parse."""
    lines = ["(version 1)", "(begin"]
    for title, rules in sections:
        # Written out, an empty list of filters would match everything.
        if texts := [_rule_text(rule, tag) for rule in rules if rule.filters != ()]:
            lines += ["", f"; {title}", *texts]
    return "\n".join([*lines, ")", ""])
