"""The repositories that the user's credentials reach: the workspace's remotes, as the user set them."""

import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from pinfold.accounts.outside import Outside, UsersSetting
from pinfold.accounts.remotes_ledger import own_entries
from pinfold.policy.git_urls import GitUrl, parse_url


class Remotes(NamedTuple):
    """The repositories that git may reach as the user.

    `own` are the workspace's own remotes. `all` adds its submodules, and the policy's `git.remotes`.
    `defaults` are the names that a default branch of any of them may have.
    """

    own: tuple[GitUrl, ...]
    all: tuple[GitUrl, ...]
    defaults: frozenset[str]


def rewritten(url: str, config: Sequence[UsersSetting]) -> Iterator[str]:
    """The URL as git fetches from it, and as it pushes to it if that differs. The longest match wins."""
    for suffix in (".insteadof", ".pushinsteadof"):
        rules = [it for it in config if it.key.startswith("url.") and it.key.endswith(suffix)]
        if matching := [it for it in rules if url.startswith(it.value)]:
            key, start, _ = max(matching, key=lambda it: len(it.value))
            yield key.removeprefix("url.").removesuffix(suffix) + url.removeprefix(start)
        elif suffix == ".insteadof":
            yield url


def beside(remote: str, url: str) -> str:
    """A submodule's URL, which may be relative to that of the repository around it."""
    if not url.startswith(("./", "../")):
        return url
    found = re.fullmatch(r"([^:/]+://[^/]*|[^:/]*:)(.*)", remote)
    return found[1] + posixpath.normpath(f"{found[2]}/{url}") if found else ""


def resolve(
    entries: Sequence[tuple[str, str]], config: Sequence[UsersSetting], granted: Iterable[str]
) -> Remotes:
    """The repositories that git may reach as the user, by the ledger, git's settings and `git.remotes`.

    Whoever wrote the repository wrote its `.gitmodules`, and could name any other of the user's. So a
    submodule that the user has not initialised counts only if it has the same owner as one of the remotes.
    """

    def urls(texts: Iterable[str]) -> tuple[GitUrl, ...]:
        parsed = (parse_url(each) for text in texts for each in rewritten(text, config))
        return tuple(dict.fromkeys(filter(None, parsed)))

    def values(wanted: str) -> list[str]:
        return [value for kind, value in entries if kind == wanted]

    def owner(url: GitUrl) -> tuple[str, str]:
        return url.host.lower(), posixpath.dirname(url.repository.lstrip("/"))

    is_remote = re.compile(r"remote\..+\.(?:push)?url").fullmatch
    remotes = values("remote") + [it.value for it in config if is_remote(it.key) and not it.is_local]
    own = urls(remotes)
    listed = urls(beside(remote, url) for url in values("listed") for remote in remotes)
    further = [
        *urls([*values("submodule"), *granted]),
        *(it for it in listed if owner(it) in map(owner, own)),
    ]
    return Remotes(own, tuple(dict.fromkeys([*own, *further])), frozenset(values("default")))


def read(outside: Outside, granted: Iterable[str]) -> Remotes:
    """`granted` is `Settings.remotes`. The first call runs `git config`. Raises ValueError."""
    return resolve(own_entries(outside.workspace, outside.environ), outside.git_config, granted)
