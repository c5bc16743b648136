"""Decides whether a change to a git config would send the user's next push somewhere else."""

from collections.abc import Collection

from fsguard.rules.vetting.gitkeys import push_settings

GitSettings = dict[bytes, list[bytes]]


def _remotes(settings: GitSettings) -> dict[str, GitSettings]:
    found: dict[str, GitSettings] = {}
    for key, values in settings.items():
        if key.startswith(b"remote.") and key != b"remote.pushdefault":
            found.setdefault(key[len(b"remote.") : key.rindex(b".")].decode("latin-1"), {})[key] = values
    return found


def _urls(remote: GitSettings) -> set[str]:
    return {it.decode("latin-1") for key, values in remote.items() if key.endswith(b"url") for it in values}


def added_urls(old: bytes, new: bytes) -> set[str]:
    before, after = (
        {url for it in _remotes(push_settings(side)).values() for url in _urls(it)} for side in (old, new)
    )
    return after - before


def refusal(old: bytes, new: bytes, of_runs: Collection[str], is_whole: bool = True) -> str | None:
    """Why this change to a git config could send the user's next push elsewhere, or None.

    `of_runs` are the URLs that runs have added unasked. A remote without one of those is the user's. A run
    may add remotes of its own, which a push uses only by name. A `config.worktree` is not `is_whole`.
    """
    before, after = push_settings(old), push_settings(new)
    if not is_whole:
        return None if before == after else "it would change where a push goes"
    was, now = _remotes(before), _remotes(after)
    users = {name for name, it in was.items() if _urls(it) and _urls(it).isdisjoint(of_runs)}
    for name in sorted(users):
        if was[name] != now.get(name):
            return f"it would change or remove your remote {name}"
    chosen = {key: values for key, values in after.items() if not any(key in it for it in now.values())}
    for key, values in chosen.items():
        # Where the user has no remote, no push of theirs can go astray. But they may add one later.
        is_free = not users and key.endswith(b".remote")
        for name in (it.decode("latin-1") for it in values):
            is_new = values != before.get(key) or was.get(name) != now.get(name)
            if is_new and name not in (*users, ".") and not (is_free and name in now):
                return f"git setting {key.decode(errors='replace')} names a remote that is not yours"
    if users and was.get("origin") != now.get("origin") and "origin" in now:
        return "a push goes to the remote origin unless it is told otherwise"
    return None
