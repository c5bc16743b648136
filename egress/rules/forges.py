"""What a request to a forge does with git, told from its method and path, and the rules that go beyond them.

See gitprotocol-http(5), and Git LFS's batch, transfer and locking APIs.
"""

import re
from collections.abc import Iterable
from typing import Literal

from egress.rules.requests import METHOD_PARAMETER, RequestPolicy, RequestTable, readings

GitService = Literal["fetch", "offer", "push", "batch", "upload", "locks", "locking"]

# The APIs of GitLab, Gitea, GitHub Enterprise, Azure DevOps and Bitbucket, whose paths can end in any name.
API = r"(?i)/api/v\d+/|/_apis/|/rest/[^/]+/(?:latest|\d\.\d)/|\A/2\.0/"
OBJECT = r"/(?:info/lfs|gitlab-lfs)/objects/[0-9a-f]{64}"
SERVICES: tuple[tuple[str, str, GitService], ...] = (
    ("GET", r"/info/refs\?service=git-upload-pack", "fetch"),
    ("POST", "/git-upload-pack", "fetch"),
    ("GET", r"/info/refs\?service=git-receive-pack", "offer"),
    ("POST", "/git-receive-pack", "push"),
    ("POST", "/info/lfs/objects/batch", "batch"),
    ("GET", OBJECT, "fetch"),
    ("PUT", rf"{OBJECT}(?:/\d+)?", "upload"),
    ("POST", "/info/lfs(?:/objects)?/verify", "upload"),
    ("GET", r"/info/lfs/locks(?:\?.*)?", "locks"),
    ("POST", "/info/lfs/locks/verify", "locks"),
    ("POST", r"/info/lfs/locks(?:/[\w-]+/unlock)?", "locking"),
)


def plain_path(target: str) -> str | None:
    """The decoded path, unless servers could read it, or the method, in more than one way."""
    path, _, query = target.partition("?")
    try:
        segments = readings(path)[-1]
    except ValueError:
        return None
    return None if re.search(METHOD_PARAMETER, query) else "/" + "/".join(segments)


def git_service(method: str, target: str) -> tuple[str, GitService] | None:
    """The repository's path, without `.git`, and what is asked of it. Only git's exact requests count."""
    if (path := plain_path(target)) is None or re.search(API, path):
        return None
    spelled = path + "".join(target.partition("?")[1:])
    for wanted, ending, service in SERVICES:
        if method == wanted and (found := re.fullmatch(rf"([^?]*?)(?:\.git)?{ending}", spelled)):
            return found[1], service
    return None


def may_push(method: str, target: str) -> bool:
    """Whether some server might take it for a push, however it is spelled."""
    if method in ("GET", "HEAD"):
        return False
    return (path := plain_path(target)) is None or "receive-pack" in (path + target).lower()


def operation_rules(requests: RequestPolicy) -> RequestPolicy:
    """The `[[http]]` rules that name GraphQL operations. Those on `/graphql` itself have had their say."""

    def narrowed(tables: Iterable[RequestTable]) -> list[RequestTable]:
        return [
            RequestTable(
                table.host,
                tuple(it for it in table.rules if len(it.segments) > 1 and it.segments[0] == "graphql"),
                complete=False,
            )
            for table in tables
        ]

    return RequestPolicy(narrowed(requests.tables), map(narrowed, requests.vetoes))
