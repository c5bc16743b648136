"""Checkouts on a Mac, where git cannot change a held file. This runs in the sandbox, under `git_shim.py`."""

import os

import client  # type: ignore[import-not-found]
from git_drafts import FailedError, Git, tell  # type: ignore[import-not-found]

CHECK_OUT = (
    *("am", "apply", "bisect", "checkout", "cherry-pick", "merge", "pull", "read-tree", "rebase", "reset"),
    *("restore", "revert", "rm", "stash", "switch"),
)
RESUMING = ("--abort", "--continue", "--edit-todo", "--quit", "--show-current-patch", "--skip")
UNFINISHED = ("MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD", "BISECT_LOG", "rebase-merge", "rebase-apply")


class Look:
    """Has the supervisor bring the held files in step with the index. `GitLook` says what `writer` is.

    The files that are `behind` could not be changed. `caller` is the command line of the parent process.
    """

    def __init__(self, top: str, writer: int = -1) -> None:
        self.has_changed = bool(client.request("GitLook", [top, writer], sink=(answer := bytearray())))
        if not answer:
            raise FailedError(1)
        self._problem, count, *words, _ = os.fsdecode(bytes(answer)).split("\0")
        self.behind = [it.removeprefix(f"{top}/") for it in words[: int(count)]]
        self.caller = words[int(count) :]

    def insist(self) -> None:
        """Fails if it is not known which files are behind."""
        if self._problem:
            tell(f"pinfold: {self._problem}", 2)
            raise FailedError(1)


def explain(behind: list[str]) -> None:
    import shlex

    tell(f"pinfold: {', '.join(behind)} could not be changed, and no longer matches the index", 2)
    tell("pinfold: a commit would take the branch's change back, until `pinfold review` has applied it", 2)
    tell(f"pinfold: to go back instead: git reset EARLIER -- {shlex.join(behind)}; git checkout EARLIER", 2)


class Checkout:
    """Wraps a command that writes the checkout, so that it fails if a held file cannot follow."""

    def __init__(self, git: Git, top: str) -> None:
        place = [f"--git-dir={git.ask('rev-parse', '--absolute-git-dir')}", f"--work-tree={top}", "-C", top]
        self.git, self.top = Git([*git.start, "-c", "core.fsmonitor=false", *place], git.drafts), top
        self.head, self.behind = self._head(), Look(top, 0).behind

    def _head(self) -> list[str]:
        """The commit, and the branch or "HEAD"."""
        return str(self.git.ask("rev-parse", "HEAD", "--symbolic-full-name", "HEAD")).split("\n")

    def _is_closed(self, path: str) -> bool:
        file = f"{self.top}/{path}"
        return os.path.islink(file) or not (os.path.isdir(file) or os.access(file, os.W_OK))

    def look_ahead(self, command: str, words: list[str]) -> None:
        """Refuses a merge or a series of picks that would stop at a held file, with the rest half done."""
        if any(it in words for it in RESUMING) or command not in ("cherry-pick", "merge", "rebase", "revert"):
            return
        names = ("@{-1}" if it == "-" else it.removeprefix("--onto=") for it in words)
        named = [it for it in names if it[:1] != "-" and self.git.ask("rev-parse", "--revs-only", it)]
        listing, last = ["--name-only", "-z", "--no-renames"], [*named, "@{upstream}"][0]
        if command == "merge":
            theirs, differing = (
                set(self.git.ask("diff", *listing, "--diff-filter=d", f"HEAD{dots}{last}", "--").split("\0"))
                for dots in ("...", "..")
            )
            paths = "\0".join(theirs & differing)
        elif command != "rebase":
            paths = self.git.ask("log", *listing, "--format=", "--no-walk", *named, "--") if named else ""
        elif words == named[:1] and self.git.output("merge-base", "--is-ancestor", last, "HEAD") is not None:
            return  # There is nothing to do.
        else:
            paths = self.git.ask(
                "log", *listing, "--format=", *(f"HEAD...{it}" for it in named or [last]), "--"
            )
        paths = "\0".join(set(paths.split("\0")))
        if client.request("GitChange", ["protected", self.top, ""], os.fsencode(paths), found := bytearray()):
            raise FailedError(1)
        protected = os.fsdecode(bytes(found)).split("\0")
        if closed := sorted({it for it in protected if it and self._is_closed(it)}):
            tell(f"pinfold: git {command} would stop at {', '.join(closed[:5])}, which is protected", 2)
            tell("pinfold: nothing was changed. Run that command outside the sandbox", 2)
            raise FailedError(1)

    def complete(self, may_go_back: bool) -> None:
        if not (refused := [it for it in self._look() if it not in self.behind]):
            return
        if may_go_back and self._go_back(refused):
            outcome = "so the checkout is back where it was. Run that command outside the sandbox"
            tell(f"pinfold: {', '.join(refused)} could not be changed, {outcome}", 2)
        else:
            explain(refused)
        raise FailedError(1)

    def _look(self, writer: int = -1) -> list[str]:
        look = Look(self.top, writer)
        look.insist()
        if look.has_changed:
            self.git.output("update-index", "-q", "--refresh")
        return look.behind

    def _go_back(self, refused: list[str]) -> bool:
        """Once the index has the old entries of those files, git has no need to write them."""
        now, folder = self._head(), self.git.ask("rev-parse", "--absolute-git-dir")
        if (
            len(self.head) != 2
            or now == self.head
            or any(os.path.lexists(f"{folder}/{it}") for it in UNFINISHED)
        ):
            return False
        commit, branch = self.head
        self.git.output("--literal-pathspecs", "reset", "-q", commit, "--", *refused)
        self.git.output("update-index", "-q", "--refresh")
        self._look(0)
        place = ["--detach"] if branch == "HEAD" else ["--no-track", "-B", branch.removeprefix("refs/heads/")]
        return self.git.output("checkout", "-q", *place, commit, "--") is not None and not self._look()


def writes_checkout(command: str, words: list[str]) -> bool:
    """Not where the index alone is meant to change."""
    letters = {f"-{letter}" for it in words if it[:1] == "-" and it[1:].isalpha() for letter in it[1:]}
    given = letters | {it for it in words if it[:2] == "--"}
    needed = {"reset": {"--hard", "--merge", "--keep"}, "restore": {"-W", "--worktree"}, "read-tree": {"-u"}}
    if command in needed:
        return bool(given & needed[command])
    return command in CHECK_OUT and not any(it.startswith("--ca") for it in given)  # --cached
