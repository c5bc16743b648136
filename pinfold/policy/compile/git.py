"""Where a repository keeps the files that git runs, and those that a commit needs, without running git."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from fsguard.rules.projects import DEPENDENCIES
from pinfold import places
from pinfold.errors import PinfoldError
from pinfold.hostile import read_real
from pinfold.policy.discovery import nearest_holding
from pinfold.policy.keys import Entry
from pinfold.policy.layers import Layer, read_file
from pinfold.policy.patterns import quote
from pinfold.policy.site import Site, within

ANY_GIT_FOLDER = "/**/.git/"
DEEPEST_INCLUDE = 10
_MOST_ALTERNATES, _LARGEST_LIST = 100, 1 << 16
# The keys of package.json in which hook managers look for commands.
HOOK_KEYS = ("husky", "gitHooks", "lint-staged", "nano-staged", "pre-commit", "simple-git-hooks")
NAMING_KEYS = (
    *(b"hookspath", b"excludesfile", b"attributesfile", b"template", b"templatedir", b"sslcainfo"),
    *(b"allowedsignersfile", b"revocationfile"),
)
# Git runs what these name during `status`, `diff`, `add` or `merge`, which an editor calls unasked.
COMMAND_KEYS = (
    b"fsmonitor",
    b"clean",
    b"smudge",
    b"process",
    b"textconv",
    b"external",
    b"command",
    b"driver",
)
_WORD = r"""(?:'[^']*'|"[^"]*"|[^\s"';&|<>]+)+"""
# A variable or a command at the start of a path, as `$(git rev-parse --show-toplevel)/`.
_COMPUTED_TOP = r"""(?:\$\([^()]*\)|`[^`]*`|\$(?!\{?HOME\b)\{?\w+\}?)(?=["']?/)"""
# Beside its own git folder, these are all that a linked worktree changes. Git writes NAME.lock and renames.
SHARED_BY_WORKTREES = (
    *("objects", "refs", "reftable", "logs", "lfs", "rr-cache", "config", "config.lock"),
    *("packed-refs", "packed-refs.lock", "packed-refs.new", "shallow", "shallow.lock"),
    *("gc.pid", "gc.pid.lock", "gc.log", "gc.log.lock", "info/refs", "info/refs_*"),
    # To trim a checkout's reflog, `git gc` locks its HEAD, which it does not change.
    *("HEAD.lock", "worktrees/*/HEAD.lock", "worktrees/*/logs"),
)


class Repository(NamedTuple):
    """Where a git checkout keeps its data.

    `folder` is the checkout's git folder, and `common` the one that it shares with other worktrees.
    """

    checkout: str
    folder: str
    common: str


def pointer(file: str, prefix: bytes = b"") -> str | None:
    """The real path that one of git's one-line files names."""
    content = (read_file(file) if os.path.isfile(file) else None) or b""
    if not content.startswith(prefix) or b"\0" in content:
        return None
    named = os.fsdecode(content.removeprefix(prefix).rstrip(b"\r\n"))
    return os.path.realpath(os.path.join(os.path.dirname(file), named)) if named else None


def find_repository(workspace: str) -> Repository | None:
    if (checkout := nearest_holding(".git", workspace)) is None:
        return None
    entry = os.path.join(checkout, ".git")
    folder = pointer(entry, b"gitdir: ") or os.path.realpath(entry)
    return Repository(checkout, folder, pointer(os.path.join(folder, "commondir")) or folder)


def object_folders(own: str, counts: Callable[[str], bool]) -> list[str]:
    """The real paths of a folder of objects and of its alternates, as `git clone --reference` leaves them.

    A run can plant a link or an alternate. So one is taken only if it leads to a folder that is named for
    objects, and that the caller `counts`.
    """
    found, named = list[str](), [own]
    for path in named:
        real = os.path.realpath(path)
        if real not in found and (real == own or (real.endswith("objects") and counts(real))):
            found.append(real)
            if listed := read_real(f"{real}/info/alternates", _LARGEST_LIST):
                lines = re.findall(rb"(?m)^[^#\n\0][^\n\0]*", listed)[: _MOST_ALTERNATES - len(named)]
                named += (os.path.join(real, os.fsdecode(it)) for it in lines)
    return found


def _may_name_a_script(content: bytes) -> bool:
    """Git LFS's commands, which many a config has, name none."""
    settings = (line.partition(b"=") for line in content.splitlines())
    values = b"".join(value for key, _, value in settings if key.rstrip().endswith(COMMAND_KEYS))
    return any(sign in values for sign in b"./\\")


def config_values(file: str, *names: bytes, commands: bool = False) -> list[tuple[bytes, str]]:
    """Entries whose key ends in one of `names`, or with `commands`, may name a script.

    Most files hold none, and are not parsed.
    """
    content = (read_file(file) if os.path.isfile(file) and os.access(file, os.R_OK) else None) or b""
    if commands and _may_name_a_script(content.lower()):
        names += COMMAND_KEYS
    if not any(name in content.lower() for name in names):
        return []
    from fsguard.rules.vetting import gitconfig  # Most launches have nothing to parse.

    try:
        entries = gitconfig.parse(content)
    except ValueError as error:
        raise PinfoldError(f"{file}: {error}, so pinfold cannot tell where git's hooks are.") from None
    return [(key, os.fsdecode(value)) for key, value in entries if value and key.endswith(names)]


def scripts(command: str, checkout: str, home: str) -> Iterator[str]:
    """The project's own files that a shell command names. Another branch may have one that is not there.

    A folder that the shell works out is taken for the checkout, where git runs the command.
    """
    for index, quoted in enumerate(re.findall(_WORD, re.sub(_COMPUTED_TOP, ".", command))):
        word = re.sub("[\"']", "", quoted)
        if word != quoted:  # It may be a command itself, as after `sh -c`.
            yield from scripts(word, checkout, home)
        top, _, rest = word.partition("/")
        parts = (home, rest) if top in ("~", "$HOME", "${HOME}") else (checkout, word)
        path = os.path.normpath(os.path.join(*parts))
        is_script = os.path.isfile(path) or word.startswith("./") or (not index and "/" in word)
        is_own = DEPENDENCIES.isdisjoint(os.fsencode(path.removeprefix(checkout)).split(b"/"))
        if is_script and is_own and within(path, checkout) and not os.path.isdir(path):
            yield path


def redirections(file: str, checkout: str, home: str, depth: int = 0) -> Iterator[tuple[str, str]]:
    """Each file that this one includes, under any condition, and the hooks and scripts that they name."""
    for key, value in config_values(file, b"path", commands=True):
        path = home + value[1:] if value.startswith("~/") else value
        if key == b"core.hookspath":
            yield "hooks", os.path.join(checkout, path)
        elif key == b"include.path" or (key.startswith(b"includeif.") and key.endswith(b".path")):
            yield "include", (included := os.path.join(os.path.dirname(file), path))
            if depth < DEEPEST_INCLUDE:
                yield from redirections(included, checkout, home, depth + 1)
        elif key.endswith(COMMAND_KEYS):
            yield from (("script", it) for it in scripts(value, checkout, home))


def user_config_files(home: str, environ: Mapping[str, str]) -> list[str]:
    folder = os.path.dirname(places.base_folder(environ, "XDG_CONFIG_HOME", ".config"))
    return [os.path.join(home, ".gitconfig"), os.path.join(folder, "git", "config")]


def named_files(site: Site, repository: Repository | None) -> list[str]:
    """The hooks, templates and lists that git's config names, without which git would work differently."""
    files = user_config_files(site.home, site.environ)
    files += [
        path for file in files for kind, path in redirections(file, "/", site.home) if kind == "include"
    ]
    values = [value for file in files for _, value in config_values(file, *NAMING_KEYS)]
    # Of these keys, this alone is one that the sandbox cannot set in the repository's own config.
    values += (
        [it for _, it in config_values(f"{repository.common}/config", b"core.hookspath")]
        if repository
        else []
    )
    paths = (site.home + value[1:] if value.startswith("~/") else value for value in values)
    return [path for path in paths if os.path.isabs(path) and not within(site.home, os.path.realpath(path))]


def protections(
    workspace: str, repository: Repository | None, home: str, environ: Mapping[str, str], baseline: Layer
) -> list[Entry]:
    """What git would run or include outside the sandbox, as entries for `deny_write`."""
    files = ["/etc/gitconfig", *user_config_files(home, environ)]
    entries = []
    if os.path.isabs(named := environ.get("GIT_CONFIG_GLOBAL", "")):
        files.append(named)
        entries.append(Entry(quote(named), "git's user config"))
    if repository:
        files += [f"{repository.common}/config", f"{repository.folder}/config.worktree"]
        entries += anchored(baseline.entries("filesystem.deny_write"), repository)
    checkout = repository.checkout if repository else workspace
    hook_folders = [f"{repository.common}/hooks"] if repository else []
    for file in files:
        for kind, path in redirections(file, checkout, home):
            if kind == "hooks":
                hook_folders.append(path)
                entries.append(hook_entry(path, "git's core.hooksPath", workspace))
            elif kind == "script":
                entries.append(hook_entry(path, "git's config has git run it", workspace))
            else:
                entries.append(Entry(quote(path), "git's config includes it"))
    hooks = [hook for folder in hook_folders for hook in installed_hooks(folder)]
    entries += [
        hook_entry(os.path.realpath(it), "a git hook links to it", workspace)
        for it in hooks
        if os.path.islink(it)
    ]
    if hooks:
        details = (("keys", HOOK_KEYS), ("vet", "package-json"))
        entries.append(Entry(f"{quote(workspace)}/**/package.json", "git's hooks run what it names", details))
    return entries


def hook_entry(path: str, reason: str, workspace: str) -> Entry:
    return Entry(quote(path), reason, (("vet", "git-hook"),) if within(path, workspace) else ())


def installed_hooks(folder: str) -> list[str]:
    try:
        return [f"{folder}/{name}" for name in os.listdir(folder) if not name.endswith(".sample")]
    except OSError:
        return []


def anchored(baseline: Sequence[Entry], repository: Repository) -> Iterator[Entry]:
    """The baseline's rules again, at this repository's git folders, which may have any name or hold links."""
    for folder in dict.fromkeys((repository.folder, repository.common)):
        for entry in baseline:
            inner = entry.match.removeprefix(ANY_GIT_FOLDER)
            if inner != entry.match and ("**" not in inner or "/.git/" not in f"{folder}/"):
                yield entry._replace(match=f"{quote(folder)}/{inner}")


def grants(workspace: str, repository: Repository | None) -> tuple[list[str], list[str]]:
    """What a linked worktree or a submodule reads and writes outside itself, as entries of a policy.

    The sandbox can plant a `.git` file. It cannot make somebody else's git folder point back at it.
    """
    link = os.path.join(workspace, ".git")
    if not repository or os.path.islink(link) or not os.path.isfile(link):
        return [], []
    _, folder, common = repository
    if not os.path.isfile(f"{common}/HEAD"):
        return [], []
    if os.path.dirname(folder) == f"{common}/worktrees" and pointer(f"{folder}/gitdir") == link:
        return [quote(common)], [quote(folder), *(f"{quote(common)}/{name}" for name in SHARED_BY_WORKTREES)]
    if folder == common and "/modules/" in folder:
        named = dict(config_values(f"{folder}/config", b"worktree")).get(b"core.worktree")
        if named and os.path.realpath(os.path.join(folder, named)) == workspace:
            return [], [quote(folder)]
    return [], []
