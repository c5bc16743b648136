"""The fixed table of requests."""

from collections.abc import Callable
from typing import Any, NamedTuple

from fsguard import codec
from pinfold.requests import desktop, git_sign, git_ssh, granting, messages, own_log
from pinfold.requests.call import Call


class RequestKind(NamedTuple):
    """One kind of request: how it is served, and how often.

    `name` is the request's in the log and in `managed.forbid`. `serve` gives the exit status. After a
    `burst`, requests wait their turn, so that there are at most `per_second`.
    """

    name: str
    serve: Callable[[Call, Any], int | None]
    per_second: float
    burst: int


def _link_editor(call: Call, request: messages.EditorLink) -> int:
    from pinfold.requests import editor  # Its WebSocket library would slow every first request.

    return editor.serve(call, request)


def _judge_command(call: Call, request: messages.Exec) -> int:
    from pinfold.requests import commands  # Only a Mac needs this, and the next.

    return commands.serve(call, request)


def _change_git(call: Call, request: messages.GitChange | messages.GitHook | messages.GitLook) -> int | None:
    from pinfold.requests import git_files

    return git_files.serve(call, request)


TABLE: dict[type, RequestKind] = {
    messages.GitSsh: RequestKind("git-ssh", git_ssh.serve, per_second=4, burst=100),
    messages.Grant: RequestKind("grant", granting.serve, per_second=0.5, burst=20),
    messages.ShowLog: RequestKind("log", own_log.serve, per_second=2, burst=20),
    messages.GitSign: RequestKind("git-sign", git_sign.serve, per_second=10, burst=200),
    messages.OpenUrl: RequestKind("open-url", desktop.open_url, per_second=0.5, burst=10),
    messages.Paste: RequestKind("paste", desktop.paste, per_second=10, burst=30),
    messages.EditorLink: RequestKind("editor", _link_editor, per_second=1, burst=20),
    messages.Exec: RequestKind("exec", _judge_command, per_second=500, burst=2000),
    messages.GitChange: RequestKind("git-config", _change_git, per_second=50, burst=500),
    messages.GitHook: RequestKind("git-config", _change_git, per_second=50, burst=500),
    messages.GitLook: RequestKind("git-look", _change_git, per_second=500, burst=2000),
}


def parse(line: bytes) -> tuple[RequestKind, object]:
    """Raises ProtocolError for all that is not one of the table's requests."""
    if len(line) > messages.LONGEST_REQUEST or not line.endswith(b"\n"):
        raise codec.ProtocolError(f"a request is one line of at most {messages.LONGEST_REQUEST} bytes")
    request = codec.decode(line, {kind.__name__: kind for kind in TABLE})
    return TABLE[type(request)], request
