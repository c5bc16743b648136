"""Picks out the git commands that need help on a Mac. Its functions give None to have plain git run.

A copy of this file runs in the sandbox, under `shim.py`, and nothing trusts it.
"""

import _signal  # type: ignore[import-not-found]
import os

from git_checkout import CHECK_OUT, Checkout, Look, explain, writes_checkout  # type: ignore[import-not-found]
from git_drafts import FailedError, Git, flat, read, split, tell  # type: ignore[import-not-found]

MAY_WRITE_CONFIG = ("branch", "checkout", "config", "push", "remote", "switch")
STAGE = ("add", "commit", "stage")
ONLY_READ = ("--", "-l", "--list", "--get", "--get-all", "--get-regexp", "get-url", "--show-origin")
WITHOUT_A_CHECKOUT = ("--bare", "--mirror", "--separate-git-dir", "--sparse", "--help", "-h")
# No alias can have the name of a command, so these common ones need no look-up.
NO_ALIAS = (
    *("", "add", "blame", "cat-file", "check-ignore", "clone", "commit", "describe", "diff", "fetch"),
    *("for-each-ref", "grep", "init", "log", "ls-files", "ls-remote", "merge-base", "rev-list", "rev-parse"),
    *("show", "status", "symbolic-ref", "tag", "worktree", *MAY_WRITE_CONFIG, *CHECK_OUT),
)


def expand(start: list[str], arguments: list[str]) -> list[str]:
    """The arguments without an alias, unless that is a shell's command."""
    for _ in range(8):
        options, operands = split("git", arguments)
        if not operands or operands[0] in NO_ALIAS:
            break
        git = Git([*start, *flat(options)], "")
        text = git.ask("config", "--get", f"alias.{operands[0]}")
        if text[:1] in ("", "!") or operands[0] in git.ask("--list-cmds=main,others").split():
            break
        import shlex

        try:
            arguments = [*flat(options), *shlex.split(text), *operands[1:]]
        except ValueError:
            break
    return arguments


def may_write_config(command: str, words: list[str]) -> bool:
    if command in ("fetch", "pull"):
        return "--set-upstream" in words
    if command not in MAY_WRITE_CONFIG or (command != "push" and set(ONLY_READ) & set(words)):
        return False
    lists_branches = all(
        it[:1] == "-" and not it.startswith(("-u", "--set", "--unset", "--edit")) for it in words
    )
    return not (command in ("branch", "remote") and lists_branches)


def _command(caller: list[str]) -> list[str]:
    """A git's command and its words. One that is not known is taken for a commit."""
    if not caller:
        return ["commit"]
    dashed = os.path.basename(caller[0]).partition("git-")[2]
    return [dashed, *caller[1:]] if dashed in (*STAGE, *CHECK_OUT) else split("git", caller[1:])[1] or [""]


def _before_staging(start: list[str], look: Look) -> None:
    look.insist()
    if look.behind:
        explain(look.behind)
        raise FailedError(1)
    has_attributes = os.path.isfile(".gitattributes") and os.access(".gitattributes", os.R_OK)
    if (has_attributes and b"filter=lfs" in read(".gitattributes")) or os.path.isdir(".git/lfs/objects"):
        import tempfile

        with tempfile.TemporaryDirectory(prefix="git-") as drafts:
            Git([*start, "-c", "core.fsmonitor=false"], drafts).install_lfs_hooks(True)


def monitor(start: list[str]) -> int:
    """As `core.fsmonitor`, which any git calls as it reads the index, even one that no shim has started.

    A monitor's failure does not stop git, so a signal does.
    """
    git = os.getppid()
    try:
        look = Look(top := os.getcwd())
        command, *words = _command(look.caller)
        if writes_checkout(command, words):
            Look(top, git)
        if command in STAGE:
            _before_staging(start, look)
    except (FailedError, OSError) as error:
        if isinstance(error, OSError):
            tell(f"pinfold: git is stopped, as its held files and hooks could not be checked: {error}", 2)
        os.kill(git, _signal.SIGTERM)
    # Any file may have changed. To Watchman outside, this token is the beginning of time.
    os.write(1, b"c:0:0\0/\0")
    return 0


def run(start: list[str], arguments: list[str]) -> int | None:
    """`start` is the real git's command line, up to its arguments."""
    options, operands = split("git", expand(start, arguments))
    command, *words = operands or [""]
    is_placed = any(it[0].startswith("--git-dir") for it in options) or "GIT_DIR" in os.environ
    makes = command in ("init", "clone") or operands[:2] == ["worktree", "add"]
    if makes and (is_placed or any(it.partition("=")[0] in WITHOUT_A_CHECKOUT for it in arguments)):
        return None
    configures, checks_out = may_write_config(command, words), writes_checkout(command, words)
    sets_up_lfs = (
        command == "lfs" and words[:1] in (["install"], ["track"], ["update"]) and "--skip-repo" not in words
    )
    needs_hooks = sets_up_lfs or command == "push"
    if "GIT_COMMON_DIR" in os.environ or not (makes or configures or checks_out or needs_hooks):
        return None
    import tempfile

    here, there = os.getcwd(), os.path.join(".", *(it[1] for it in options if it[0] == "-C"))
    if not os.path.isdir(there):
        return None
    os.chdir(there)
    try:
        with tempfile.TemporaryDirectory(prefix="git-") as drafts:
            git = Git([*start, *flat([it for it in options if it[0] != "-C"])], os.path.realpath(drafts))
            if makes:
                make = git.add_worktree if command == "worktree" else getattr(git, command)
                status: int | None = make(words[command == "worktree" :])
                return status
            if needs_hooks:
                git.install_lfs_hooks(sets_up_lfs)
            common = git.common_folder() if configures else None
            is_plain = checks_out and "GIT_INDEX_FILE" not in os.environ
            if not (top := git.ask("rev-parse", "--show-toplevel") if is_plain else ""):
                return git.with_draft_config(common, command, *words) if common else None
            checkout = Checkout(git, top)
            checkout.look_ahead(command, words)
            try:
                git.with_draft_config(common, command, *words) if common else git.do(command, *words)
            except FailedError:
                checkout.complete(may_go_back=command in ("checkout", "switch"))
                raise
            checkout.complete(may_go_back=True)
            return 0
    except FailedError as error:
        return int(error.args[0])
    finally:
        if os.path.isdir(here):  # A checkout may have removed it.
            os.chdir(here)
