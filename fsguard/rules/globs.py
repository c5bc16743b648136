"""Gitignore-style patterns over absolute paths, as bytes, one component at a time."""

import functools
import re
from typing import NamedTuple

ANY_DEPTH = b"**"

_TOKEN = re.compile(rb"\\(.)|(\*+)|(\?)|\[([!^]?)(\]?[^\]]*)\]|(.[^\\*?[]*)", re.DOTALL)
# `?` is one character, which in UTF-8 is a lead byte and its continuation bytes.
_CHARACTER = rb".[\x80-\xbf]*+"


class Component(NamedTuple):
    """One step of a pattern: a literal name, a wildcard (as a regular expression) or any depth.

    Every name that a wildcard matches holds its `fragment`.
    """

    text: bytes
    literal: bytes | None = None
    expression: bytes | None = None
    fragment: bytes = b""


def has_special(pattern: bytes) -> bool:
    """Whether it has a wildcard or a backslash."""
    return pattern.translate(None, b"\\*?[") != pattern


def escape(path: bytes) -> bytes:
    """The pattern that matches exactly this path."""
    return re.sub(rb"([\\*?\[])", rb"\\\1", path) if has_special(path) else path


@functools.lru_cache(maxsize=1024)
def _component(text: bytes) -> Component:
    """Compiles one step of a pattern to a literal name or a regular expression. Raises ValueError."""
    if not has_special(text):
        return Component(text, text)
    if text == ANY_DEPTH:
        return Component(text)
    fragments, runs = [b""], [b""]
    for escaped, star, question, negation, members, plain in _TOKEN.findall(text):
        if escaped or plain:
            fragments[-1] += escaped or plain
            runs[-1] += re.escape(escaped or plain)
            continue
        fragments.append(b"")
        if star:
            runs.append(b"")
        elif question:
            runs[-1] += _CHARACTER
        elif members.startswith(b"[:"):
            raise ValueError("a class such as [[:digit:]] is not supported; write a range such as [0-9]")
        elif members and members.isascii():
            listed = b"-".join(map(re.escape, members.split(b"-")))
            runs[-1] += b"(?%s[%s])%s" % (b"!" if negation else b"=", listed, _CHARACTER)
        else:
            raise ValueError("a [...] set must hold at least one character, and only ASCII ones")
    if len(fragments) == 1:
        return Component(text, literal=fragments[0])
    # Atomic groups keep matching linear: the sandbox chooses the names, and must not stall the gate.
    middle = b"".join(b"(?>.*?%s)" % run for run in runs[1:-1])
    expression = runs[0] + middle + (b".*" + runs[-1] if len(runs) > 1 else b"")
    try:
        if b"[" in text:  # Nothing else can fail, and most expressions are never needed.
            re.compile(expression, re.DOTALL)
    except re.error as error:
        raise ValueError(f"its [...] set is not valid: {error.msg}") from None
    return Component(text, expression=expression, fragment=max(fragments, key=len))


@functools.lru_cache(maxsize=1024)
def parse(pattern: bytes) -> tuple[Component, ...]:
    """Split an absolute pattern. Raises ValueError, with the cause, for one that cannot match."""
    if not pattern.startswith(b"/") or b"\0" in pattern:
        raise ValueError("a pattern must be an absolute path without NUL")
    names = [name for name in pattern.split(b"/") if name not in (b"", b".")]
    if b".." in names:
        raise ValueError("`..` cannot follow a wildcard")
    # A rule covers what lies beneath its match already. Left as `**`, a trailing one would match at
    # every depth, and so outrank each rule inside the folder.
    while names[-2:] == [ANY_DEPTH, ANY_DEPTH]:
        names.pop()
    if names[-1:] == [ANY_DEPTH]:
        names[-1] = b"*"
    return tuple(map(_component, names))


@functools.lru_cache(maxsize=1024)
def base(pattern: bytes) -> tuple[bytes, bool]:
    """The path before the first wildcard, and whether that is the whole pattern."""
    names: list[bytes] = []
    for component in parse(pattern):
        if component.literal is None:
            return b"/" + b"/".join(names), False
        names.append(component.literal)
    return b"/" + b"/".join(names), True


def within(path: bytes, folder: bytes) -> bool:
    """Whether `path` is `folder` or lies beneath it. Both are normalised and absolute."""
    return path == folder or path.startswith(folder.rstrip(b"/") + b"/")
