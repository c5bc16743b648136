"""Git on a Mac, where the sandbox can neither make a `.git` nor write a repository's config or hooks.

Git works on a draft in the temp folder, and the supervisor is asked to write what it alone can. This runs
in the sandbox, under `git_shim.py`.
"""

import _signal  # type: ignore[import-not-found]
import os
import sys

import client  # type: ignore[import-not-found]

TAKE_VALUES = {
    "git": "-C -c --attr-source --config-env --git-dir --namespace --work-tree",
    "init": "-b --initial-branch --object-format --ref-format --template",
    "clone": "-b -c -j -o -u --branch --bundle-uri --config --depth --filter --jobs --origin --ref-format "
    "--reference --reference-if-able --revision --server-option --shallow-exclude --shallow-since "
    "--template --upload-pack",
    "worktree": "-b -B",
}
QUIET, RECURSIVE = {"-q", "--quiet"}, ("--recursive", "--recurse-submodules")


class FailedError(Exception):
    """A step has failed with this status, and has said why."""


def split(command: str, words: list[str]) -> tuple[list[list[str]], list[str]]:
    """The options, each with its value, and the operands. Git's own options end at the first operand."""
    options, operands, rest = [], [], iter(words)
    for word in rest:
        if word == "--" or (command == "git" and word[:1] != "-"):
            operands += [word, *rest][word == "--" :]
        elif word[:2] == "--" or command == "git":
            options.append([word, next(rest, "")] if word in TAKE_VALUES[command].split() else [word])
        elif word[:1] == "-" and word != "-":
            for end, letter in enumerate(word[1:], 2):  # As in `-qb main` and `-bmain`.
                if f"-{letter}" in TAKE_VALUES[command].split():
                    options.append([f"-{letter}", word[end:] or next(rest, "")])
                    break
                options.append([f"-{letter}"])
        else:
            operands.append(word)
    return options, operands


def flat(options: list[list[str]]) -> list[str]:
    return [word for option in options for word in option]


def read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def write(path: str, text: str | bytes, mode: int = 0o666) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        file.write(os.fsencode(text))


def is_closed(folder: str) -> bool:
    """Whether it takes the supervisor to write this git folder's config."""
    if status := client.request("GitChange", ["ask", folder, ""]):
        raise FailedError(status)
    return status is not None


def change(kind: str, folder: str, checkout: str = "", given: bytes = b"") -> None:
    if status := client.request("GitChange", [kind, folder, checkout], given):
        raise FailedError(status)


def tell(text: str, stream: int) -> None:
    client.write_all(stream, os.fsencode(f"{text}\n"))


class Git:
    """The real git with the caller's leading options, and a temp folder for drafts."""

    def __init__(self, start: list[str], drafts: str) -> None:
        self.start, self.drafts, self.draft = start, drafts, f"{drafts}/git"

    def output(self, *words: str, given: bytes = b"") -> bytes | None:
        """None if git fails."""
        import subprocess

        done = subprocess.run([*self.start, *words], input=given, capture_output=True)
        return None if done.returncode else done.stdout

    def ask(self, *words: str) -> str:
        """The output, or nothing if git fails."""
        return os.fsdecode(self.output(*words) or b"").removesuffix("\n")

    def do(self, *words: str, **variables: str) -> None:
        import subprocess

        git = subprocess.Popen([*self.start, *words], env=os.environ | variables, close_fds=False)
        for number in (_signal.SIGINT, _signal.SIGTERM, _signal.SIGHUP):
            _signal.signal(number, lambda received, _: git.send_signal(received))
        if status := git.wait():
            raise FailedError(status if status > 0 else 128 - status)

    def common_folder(self) -> str | None:
        """The repository's, if its config is closed."""
        found = self.ask("rev-parse", "--git-common-dir")
        return os.path.realpath(found) if found and is_closed(os.path.realpath(found)) else None

    def with_draft_config(self, common: str, *words: str) -> int:
        """Runs git on a folder of links to the repository's files, in which the config alone is a copy."""
        import shutil

        old = read(f"{common}/config")
        os.mkdir(self.draft)
        links = [(common, self.draft, "config")]
        if (
            b"../" in old and b"[include" in old.lower()
        ):  # An included file is found from the config's own folder.
            links.append((os.path.dirname(common), self.drafts, "git"))
        for real, mirror, own in links:
            for name in set(os.listdir(real)) - {own, ".git", "config.lock", "HEAD.lock"}:
                os.symlink(f"{real}/{name}", f"{mirror}/{name}")
        write(f"{self.draft}/config", old)
        try:
            self.do(*words, GIT_COMMON_DIR=self.draft, **({} if words[0] == "config" else self._settings()))
        finally:
            for entry in os.scandir(self.draft):
                if entry.name == "HEAD" and not entry.is_symlink():  # `git branch -m` has replaced the link.
                    write(f"{common}/HEAD.lock", read(entry.path))
                    os.rename(f"{common}/HEAD.lock", f"{common}/HEAD")
                elif entry.name not in ("config", "hooks", "branches") and not entry.is_symlink():
                    shutil.move(entry.path, f"{common}/{entry.name}")
            if (new := read(f"{self.draft}/config")) != old:
                change("config", common, given=old + b"\0" + new)
        return 0

    def _settings(self) -> dict[str, str]:
        """No `git gc` may outlive the draft, and no hook may take it for another repository's folder."""
        import shlex
        import tempfile

        real = os.path.abspath(self.ask("rev-parse", "--git-path", "hooks"))
        hooks, given = tempfile.mkdtemp(dir=self.drafts), os.environ.get("GIT_CONFIG_PARAMETERS", "")
        ours = f"{given} 'gc.auto=0' 'maintenance.auto=false' 'core.hooksPath={hooks}'".lstrip()
        for name in os.listdir(real) if os.path.isdir(real) else ():
            if not name.endswith(".sample") and os.access(f"{real}/{name}", os.X_OK):
                lines = (
                    "#!/bin/sh\nunset GIT_COMMON_DIR",
                    f"ours={shlex.quote(ours)}",
                    f'GIT_CONFIG_PARAMETERS={shlex.quote(given)}${{GIT_CONFIG_PARAMETERS#"$ours"}}',
                    f'exec {shlex.quote(f"{real}/{name}")} "$@"\n',
                )
                write(f"{hooks}/{name}", "\n".join(lines), 0o700)
        return {"GIT_CONFIG_PARAMETERS": ours}

    def install_lfs_hooks(self, is_wanted: bool) -> None:
        """Git LFS ignores its own failure to write them, and a push would then leave its files behind."""
        import shutil

        places = self.ask("rev-parse", "--git-common-dir", "--git-path", "hooks", "--show-cdup").split("\n")
        if len(places) < 2 or os.path.lexists(f"{places[1]}/pre-push"):
            return
        attributes = "".join(places[2:]) + ".gitattributes"
        is_wanted = is_wanted or os.path.isdir(f"{places[0]}/lfs/objects")
        is_wanted = is_wanted or (os.path.isfile(attributes) and b"filter=lfs" in read(attributes))
        if not (is_wanted and shutil.which("git-lfs") and is_closed(os.path.realpath(places[0]))):
            return
        if not self.ask("config", "--local", "lfs.repositoryformatversion"):  # It would try that at each use.
            old = read(f"{places[0]}/config")
            new = old + b"\n" * (old[-1:] != b"\n") + b"[lfs]\n\trepositoryformatversion = 0\n"
            change("config", os.path.realpath(places[0]), given=old + b"\0" + new)
        drafts, hooks = f"{self.drafts}/lfs", os.path.realpath(places[1])
        self.output("-c", f"core.hooksPath={drafts}", "lfs", "update")
        for name in {"pre-push", *os.listdir(drafts)}:
            hook = f"{hooks}/{name}"
            if not os.path.lexists(hook) and client.request("GitHook", [hook], read(f"{drafts}/{name}")):
                raise FailedError(1)

    def _install(self, checkout: str) -> None:
        """Makes the draft, a whole new repository, that of the checkout."""
        import glob
        import shutil

        self.ask("config", "--file", f"{self.draft}/config", "--unset", "core.worktree")
        os.makedirs(checkout, exist_ok=True)
        change("init", f"{checkout}/.git", given=read(f"{self.draft}/config"))
        names = set(os.listdir(self.draft)) - {"config", "hooks", "branches", "info"}
        for name in (*names, *glob.glob("info/*", root_dir=self.draft)):
            shutil.move(f"{self.draft}/{name}", f"{checkout}/.git/{name}")

    def init(self, words: list[str]) -> int | None:
        options, operands = split("init", words)
        checkout = os.path.realpath(operands[0] if operands else ".")
        if operands[1:] or not is_closed(folder := f"{checkout}/.git"):
            return None
        if os.path.lexists(folder):
            return self.with_draft_config(folder, "init", *words) if os.path.isdir(folder) else None
        self.do("init", "-q", *flat(options), GIT_DIR=self.draft, GIT_WORK_TREE=checkout)
        self._install(checkout)
        if QUIET.isdisjoint(flat(options)):
            tell(f"Initialized empty Git repository in {folder}/", 1)
        return 0

    def clone(self, words: list[str]) -> int | None:
        options, operands = split("clone", words)
        if len(operands) not in (1, 2):
            return None
        source = operands[0].rstrip("/").removesuffix("/.git").removesuffix(".git").removesuffix(".bundle")
        name = operands[1] if operands[1:] else source.replace(":", "/").rpartition("/")[2]
        checkout = os.path.realpath(name)
        is_taken = os.path.lexists(checkout) and (not os.path.isdir(checkout) or os.listdir(checkout))
        if is_taken or not is_closed(f"{checkout}/.git"):
            return None
        if QUIET.isdisjoint(flat(options)):
            tell(f"Cloning into '{name}'...", 2)
        kept = flat([it for it in options if it[0] not in RECURSIVE])
        self.do("clone", *kept, "-qn", "--", operands[0], self.draft, GIT_WORK_TREE=f"{self.drafts}/tree")
        self._install(checkout)
        if {"-n", "--no-checkout"}.isdisjoint(flat(options)):
            os.chdir(checkout)
            self.install_lfs_hooks("filter=lfs" in self.ask("cat-file", "blob", "HEAD:.gitattributes"))
            self.do("reset", "-q", "--hard")
            if set(RECURSIVE) & set(words):
                self.do("submodule", "update", "--init", "--recursive")
        return 0

    def add_worktree(self, words: list[str]) -> int | None:
        options, operands = split("worktree", words)
        given = {it[0]: it[-1] for it in options}
        tracking = {"--track", "--no-track"} & given.keys()
        known = {"-b", "-B", "-d", "--detach", "-f", "--force", "--no-checkout", *QUIET, *tracking}
        if len(operands) not in (1, 2) or given.keys() - known or not (common := self.common_folder()):
            return None
        checkout = os.path.realpath(operands[0])
        if os.path.lexists(checkout) and (not os.path.isdir(checkout) or os.listdir(checkout)):
            return None
        if os.path.isdir(f"{common}/reftable"):  # There, HEAD is no plain file.
            return None
        name, start = os.path.basename(checkout), (*operands, "HEAD")[1]
        branch, is_new = given.get("-b") or given.get("-B"), True
        if not branch and given.keys().isdisjoint(("-d", "--detach")):
            wanted = start if operands[1:] else name
            remotes = self.ask("for-each-ref", "--format=%(refname)", f"refs/remotes/*/{wanted}").split()
            if self.ask("rev-parse", "--verify", f"refs/heads/{wanted}"):
                branch, is_new = wanted, False
            elif not operands[1:]:
                branch = name
            elif len(remotes) == 1 and not self.ask("rev-parse", "--verify", start):
                branch, start = wanted, remotes[0]
        if not is_new:
            is_in_use = self.ask("for-each-ref", "--format=%(worktreepath)", f"refs/heads/{branch}").strip()
            if is_in_use and given.keys().isdisjoint(("-f", "--force")):
                return None
        elif not (commit := self.ask("rev-parse", "--verify", f"{start}^{{commit}}")):
            return None
        elif branch:
            self.with_draft_config(
                common, "branch", "-q", *["-f"] * ("-B" in given), *tracking, branch, start
            )
        plain = "".join(it if it.isalnum() or it == "_" else "-" for it in name)
        folders = (f"{common}/worktrees/{plain}{number or ''}" for number in range(sys.maxsize))
        folder = next(it for it in folders if not os.path.lexists(it))
        os.makedirs(checkout, exist_ok=True)
        change("worktree", folder, checkout)
        write(f"{folder}/gitdir", f"{checkout}/.git\n")
        write(f"{folder}/HEAD", f"ref: refs/heads/{branch}\n" if branch else f"{commit}\n")
        if "--no-checkout" not in given:
            self.do("-C", checkout, "reset", "--hard", *QUIET & given.keys())
        return 0
