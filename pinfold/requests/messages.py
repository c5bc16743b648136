"""What the tree may ask for. A request is one line of JSON, checked field by field by `fsguard.codec`.

No text of a request is given to a program. It only chooses among what the user has set up.
"""

from typing import Literal, NamedTuple

LONGEST_REQUEST = 8192


class GitSsh(NamedTuple):
    """Talk to one of git's services by ssh. `host` may have a user before it, and `port` 0 is ssh's own."""

    host: str
    port: int
    service: str
    path: str
    version_2: bool


class ShowLog(NamedTuple):
    """List this run's denials."""


class Grant(NamedTuple):
    """Ask the user for what `pinfold allow` would add. A path is absolute."""

    kind: Literal["host", "read", "write", "exec", "socket", "push", "remote", "expose", "env"]
    target: str
    reason: str


class GitSign(NamedTuple):
    """Sign the commit or tag that follows. `key` is what git would give its signing program."""

    format: Literal["openpgp", "x509", "ssh"]
    key: str


class OpenUrl(NamedTuple):
    """Open this in the user's browser. It is the one text that a program gets: checked, encoded and shown."""

    url: str


class Paste(NamedTuple):
    """Give the clipboard's image in this type, or without one, the types that it has."""

    kind: Literal["", "image/png", "image/jpeg", "image/gif", "image/webp", "image/bmp"]


class EditorLink(NamedTuple):
    """Name the editor that has the workspace open or, if it `connects`, talk to that."""

    connects: bool


class Exec(NamedTuple):
    """On a Mac: judge the command whose name and arguments follow, with NULs between them."""

    path: str
    sha256: str
    is_written: bool


class GitChange(NamedTuple):
    """On a Mac: write in a git `folder` what Seatbelt keeps read-only. "ask" only asks whether it does.

    After "config" come the old content, a NUL and the new. After "init" comes a new repository's config.
    After "protected" come a checkout's paths with NULs between them, and the read-only ones are given back.
    """

    kind: Literal["ask", "config", "init", "worktree", "protected"]
    folder: str
    checkout: str


class GitLook(NamedTuple):
    """On a Mac: have a checkout's held files follow its index.

    A `writer` is the id of a process that is about to write the checkout, 0 if that is not known, or -1.
    The answer has why the look has failed or nothing, the number of files that cannot follow, their paths,
    and the command line of what has started the caller, as far as it is known. Each has a NUL after it.
    """

    checkout: str
    writer: int


class GitHook(NamedTuple):
    """On a Mac: make a hook with the content that follows, if that is harmless."""

    path: str
