"""Turns a path as people write it into patterns over real paths, which are what the gate judges."""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from fsguard.rules import globs
from fsguard.rules.globs import has_special

MOST_LINKS = 40
VARIABLE = re.compile(r"\\.|\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)(?::-([^}]*))?\}|\{)", re.ASCII)


class UnsetVariable(ValueError):
    """A path names a variable that has no value and no default."""

    def __init__(self, name: str) -> None:
        super().__init__(f"${name} is not set. Set it, or give a default as in ${{{name}:-/some/path}}")
        self.name = name


class Resolution(NamedTuple):
    """Where a pattern leads. `links` are those on the way, and `aliases` its spelling at each of them."""

    target: bytes
    links: tuple[bytes, ...] = ()
    aliases: tuple[bytes, ...] = ()


def literal(path: str) -> bytes:
    """The pattern that matches exactly this path."""
    return globs.escape(os.fsencode(path))


def quote(path: str) -> str:
    """The entry of a policy file that means exactly this path."""
    return os.fsdecode(literal(path)).replace("$", "\\$")


def floats(text: str) -> bool:
    """Whether, as in gitignore, this is a bare name that a denial or a question matches at any depth."""
    name = text.rstrip("/")
    return "/" not in name and name not in ("", ".", "..", "~") and not name.startswith(("$", "!"))


class PatternResolver:
    """Expands `~` and variables in a path pattern, and follows the symbolic links in it.

    It reads each link once, so that all rules see the same target even if the link changes meanwhile.
    """

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._variables = variables
        self._links: dict[bytes, bytes | None] = {}
        self._real = {b"": True}
        self._values: dict[str, str] = {}

    def resolve(self, text: str, base: str) -> Resolution:
        """Where an entry of a policy leads, with relative paths starting at `base`. Raises ValueError."""
        return self.trace(self.expand(text, base))

    def expand(self, text: str, base: str) -> bytes:
        """The absolute pattern, with its links not yet followed. Raises ValueError."""
        if text.startswith("!"):
            raise ValueError("there is no negation; list the exception under `read` or `write`")
        pattern = os.fsencode(self._substitute(text))
        return pattern if pattern.startswith(b"/") else literal(base) + b"/" + pattern.removeprefix(b"./")

    def _substitute(self, text: str) -> str:
        if text == "~" or text.startswith("~/"):
            text = "$HOME" + text[1:]
        elif text.startswith("~"):
            raise ValueError(f"only `~/` is expanded; write the path in full, or `./{text}`")
        return VARIABLE.sub(self._known_value, text) if "$" in text else text

    def _known_value(self, found: re.Match[str]) -> str:
        return self._values.get(found[0]) or self._values.setdefault(found[0], self._value(found))

    def _value(self, found: re.Match[str]) -> str:
        if found[0] == "${":
            raise ValueError("a variable is written $NAME, ${NAME} or ${NAME:-default}")
        if not (name := found[1] or found[2]):
            return found[0]
        if value := self._variables.get(name):
            return os.fsdecode(literal(value))
        if not found[3]:
            raise UnsetVariable(name)
        return self._substitute(found[3])

    def trace(self, pattern: bytes) -> Resolution:
        """Follow the links in the part before the first wildcard. Raises ValueError for a bad pattern."""
        is_real = pattern.startswith(b"/") and not has_special(pattern) and self._is_real(pattern)
        return Resolution(pattern) if is_real else self._walk(pattern)

    def real_path(self, path: str) -> str:
        """As `os.path.realpath`, but quick for a path without links."""
        return path if path.startswith("/") and self._is_real(os.fsencode(path)) else os.path.realpath(path)

    def _is_real(self, path: bytes) -> bool:
        """Whether it has no link and no dots. Most of the baseline lies in a few folders, which are known."""
        unknown = []
        while path not in self._real:
            unknown.append(path)
            path = path.rpartition(b"/")[0]
        is_real = self._real[path]
        for path in reversed(unknown):
            is_real = is_real and not path.endswith((b"/", b"/.", b"/..")) and self._read_link(path) is None
            self._real[path] = is_real
        return is_real

    def _walk(self, pattern: bytes) -> Resolution:
        pending, tail = split_literal(pattern)
        pending.reverse()
        real, aliases = b"", []
        links: list[bytes] = []
        while pending:
            name = pending.pop()
            if name == b"..":
                real = real.rpartition(b"/")[0]
                continue
            step = real + b"/" + name
            target = self._read_link(step)
            if target is None or len(links) == MOST_LINKS:
                real = step
                continue
            links.append(step)
            if b".." in pending:
                aliases.append(globs.escape(step))
            else:
                aliases.append(globs.escape(b"/".join([step, *reversed(pending)])) + tail)
            real = b"" if target.startswith(b"/") else real
            pending += reversed(names_in(target))
        return Resolution(globs.escape(real) + tail or b"/", tuple(links), tuple(aliases))

    def _read_link(self, path: bytes) -> bytes | None:
        if path not in self._links:
            try:
                self._links[path] = os.readlink(path)
            except OSError:
                self._links[path] = None
        return self._links[path]


def names_in(path: bytes) -> list[bytes]:
    return [name for name in path.split(b"/") if name not in (b"", b".")]


def split_literal(pattern: bytes) -> tuple[list[bytes], bytes]:
    """The names before the first wildcard, `..` among them, and the rest of the pattern."""
    names = names_in(pattern)
    for index, name in enumerate(names):
        if has_special(name):
            if (plain := globs.parse(b"/" + name)[0].literal) is None:
                tail = b"/" + b"/".join(names[index:])
                globs.parse(tail)
                return names[:index], tail
            names[index] = plain
    return names, b""
