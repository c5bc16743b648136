"""The line that lifts a denial. It names the cause, which may be wider than the attempt."""

import os
import re
import shlex

from pinfold.log.groups import literal_rule, spell
from pinfold.log.record import Record

# A toolchain that is refused the first of its hosts would be refused the next.
PRESET_HOSTS = {
    "go": ("proxy.golang.org", "sum.golang.org"),
    "java": ("repo.maven.apache.org", "repo1.maven.org", "plugins.gradle.org", "services.gradle.org"),
    "node": ("registry.npmjs.org", "registry.yarnpkg.com"),
    "python": ("pypi.org", "files.pythonhosted.org"),
    "rust": ("index.crates.io", "static.crates.io"),
}
# The names that programs make up for a moment: by "tmp", by a process id or other long number, by sed, and
# by mkstemp(3), whose six characters are told from a word by their mixed case.
_TEMPORARY = (
    r"\.te?mp(?:$|[.-]?\w*\d|\.|\w{6}$)|^\.?tmp[._-]?(?=\w*[\dA-Z_]|[a-z]{8}$)\w{6}|\.\d{5,}$|^sed\w{6}$(?<![a-z]{6})"
    r"|[.-](?=\w*[a-z])(?=\w+[A-Z])[^\W_]{6}$|[.-][0-9a-f]{16,}$"
)
# What a tool reads first of a repository, of its objects or of a package. It would be refused the rest next.
_FIRST_OF_A_FOLDER = r"(.*\.git/(?:modules/.+/)?objects)/.*|(.*\.git)/HEAD|(.*)/(?:Cargo\.toml|go\.mod)"
# Git takes another name for a new worktree's folder at each try.
_OF_A_WORKTREE = r"(.*/\.git/worktrees)/.*"


def _wider(record: Record, rule: str) -> str | None:
    """The folder that the attempt stands for, if any."""
    if record.kind == "read" and record.cause == "unlisted":
        found = re.fullmatch(_FIRST_OF_A_FOLDER, rule)
        return found and "".join(found.groups(""))
    if (
        record.kind == "write"
        and record.cause == "unlisted"
        and (found := re.fullmatch(_OF_A_WORKTREE, rule))
    ):
        return found[1]
    folder, name = os.path.split(rule)
    return folder if record.kind == "write" and re.search(_TEMPORARY, name) else None


def lasting_rule(record: Record) -> str | None:
    """As `literal_rule`, but an attempt may stand for its folder. No hint opens all of HOME."""
    rule = literal_rule(record)
    if record.kind == "write" and record.cause == "rule" and record.target.endswith("/.git"):
        return rule if record.is_request else None  # That file could then send git to any hooks.
    if rule is None or record.is_request or not (folder := _wider(record, rule)):
        return rule
    spans_home = f"{os.path.realpath(os.path.expanduser('~'))}/".startswith(f"{folder.rstrip('/')}/")
    if record.cause == "unlisted" and not spans_home:
        return folder
    return rule if record.kind == "read" else None


def allow_arguments(record: Record) -> str | None:
    rule = lasting_rule(record)
    if rule is None or record.decision != "deny" or record.final or record.kind == "http":
        return None
    return spell(record.kind, rule)


def allow_line(record: Record, config: str | None = None) -> str | None:
    """`config` is the policy file, for a run that was given one."""
    if not (words := allow_arguments(record)):
        return None
    if record.cause == "unlisted":
        words = next((f"--preset {name}" for name, hosts in PRESET_HOSTS.items() if words in hosts), words)
    return f"pinfold allow {words}" + (f" --config {shlex.quote(config)}" if config else "")
