"""Runs the user's git, ssh and signing programs outside the sandbox, by nothing that the tree can change."""

import functools
import os
import re
import shutil
import string
import subprocess
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from pinfold.accounts.remotes_ledger import own_repository
from pinfold.policy.compile.git import Repository

_SECONDS = 30
# These would point git at another repository, or have it speak another protocol.
_DROPPED = ("GIT_DIR", "GIT_COMMON_DIR", "GIT_WORK_TREE", "GIT_CONFIG", "GIT_PROTOCOL", "PWD")
# These stay whatever they name. The two that name a command are checked where it is run.
_KEPT = ("HOME", "SSH_AUTH_SOCK", "GIT_SSH", "GIT_SSH_COMMAND")


class UsersSetting(NamedTuple):
    """A setting, as the user's own git reports it.

    `key` is as `git config --list` prints it. `is_local` says that the repository's own file has it.
    """

    key: str
    value: str
    is_local: bool


class UsersPrograms:
    """The user's programs and variables, without any that lead to what the tree may change.

    `is_open(path)` says whether the tree may change a path. Methods raise ValueError, in words for the user.
    """

    def __init__(self, environ: Mapping[str, str], is_open: Callable[[str], bool]) -> None:
        self._given, self._is_open = environ, functools.cache(is_open)

    @functools.cached_property
    def environ(self) -> dict[str, str]:
        """A project's shell often has its folders in PYTHONPATH, LD_LIBRARY_PATH or NODE_OPTIONS."""
        kept = {}
        for name, value in self._given.items():
            entries = [it for it in value.split(":") if name in _KEPT or not self._open_path(it)]
            if name not in _DROPPED and entries:
                kept[name] = ":".join(entries)
        return kept | {"PATH": ":".join(filter(os.path.isabs, kept.get("PATH", "").split(":"))) or os.defpath}

    def expand(self, path: str) -> str:
        return self._given.get("HOME", "") + path[1:] if path.startswith("~/") else path

    def _open_path(self, text: str) -> str:
        """A path in this text that the tree may change, or put a file in, if there is one.

        No shell's quoting is followed, so each may end at a space or go on past it.
        """
        for start in re.finditer(r"""(?:^|[\s"'=;,|&<>(`!]|\B-\w)(?=~?/)""", text):
            line = re.split(r"""["'=;,|&<>()`\n]""", text[start.end() :], maxsplit=1)[0]
            for path in (self.expand(line[: it.end()]) for it in re.finditer(r"\S+", line)):
                for each in () if re.match("/dev/(?!shm)", path) else (path, f"{path}/sh"):
                    if self._is_open(each):
                        return each
        return ""

    def refuse_open(self, path: str) -> None:
        """A link may lead through the workspace and out again."""
        if self._is_open(path):
            raise ValueError(f"the sandbox can change {path}, which decides what runs outside. Protect it")
        if os.path.islink(path) and os.path.exists(path):
            self.refuse_open(os.path.join(os.path.realpath(os.path.dirname(path)), os.readlink(path)))

    def program(self, name: str) -> str:
        name = self.expand(name)
        is_placed = os.path.isabs(name) or "/" not in name
        if not (found := shutil.which(name, path=self.environ["PATH"]) if is_placed else None):
            raise ValueError(f"`{name}` is not a program on PATH, or a full path, outside the writable paths")
        self.refuse_open(found)
        return found

    def check_command(self, command: str) -> None:
        """Refuses a shell command that names a path of the tree's, or a program on PATH that links to one."""
        text = string.Template(command).safe_substitute(self._given)
        if path := self._open_path(re.sub(r"""["']|\\(?= )""", "", text)):
            self.refuse_open(path)
        for word in set(re.findall(r"[\w.+-]+", text)):
            if found := shutil.which(word, path=self.environ["PATH"]):
                self.refuse_open(found)


class Outside(UsersPrograms):
    """Runs the user's programs outside the sandbox, and reads git's settings for the workspace.

    Make it before a command runs, which costs nothing until it is used.
    """

    def __init__(self, workspace: str, environ: Mapping[str, str], is_open: Callable[[str], bool]) -> None:
        super().__init__(environ, is_open)
        self.workspace, self._repository = workspace, own_repository(workspace, environ)

    def at(self, repository: Repository | None) -> "Outside":
        """For one that is made later: gives it the repository that was there at launch."""
        self._repository = repository
        return self

    def start(
        self, words: Sequence[str], variables: Mapping[str, str] | None = None
    ) -> "subprocess.Popen[bytes]":
        """Start a program on three pipes, in `/`, and in a session of its own, which has no terminal."""
        pipe, environ = subprocess.PIPE, {**self.environ, **(variables or {})}
        environ.pop("GPG_TTY", None)  # The tree reads that terminal.
        try:
            return subprocess.Popen(
                words, 0, stdin=pipe, stdout=pipe, stderr=pipe, cwd="/", env=environ, start_new_session=True
            )
        except OSError as error:
            raise ValueError(f"`{words[0]}` could not start: {error.strerror}") from None

    def run(
        self, words: Sequence[str], given: bytes = b"", seconds: float = _SECONDS
    ) -> "subprocess.CompletedProcess[bytes]":
        with self.start(words) as process:
            try:
                output, errors = process.communicate(given, seconds)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, 9)
                raise ValueError(f"`{words[0]}` gave no answer in {seconds} s") from None
        return subprocess.CompletedProcess(words, process.returncode, output, errors)

    def git(self) -> list[str]:
        """The words that start git on the repository that was there at launch. Use it to read settings."""
        return [
            self.program("git"),
            f"--git-dir={self._repository.folder if self._repository else os.devnull}",
        ]

    @functools.cached_property
    def git_config(self) -> tuple[UsersSetting, ...]:
        """All of git's settings, in order. Of the local ones, a run can have written the harmless."""
        listed = self.run([*self.git(), "config", "--list", "--show-origin", "--null"])
        if listed.returncode:
            raise ValueError("git cannot read its settings. Run `git config --list` to see why")
        fields, found = os.fsdecode(listed.stdout).split("\0"), []
        own = (self._repository.folder, self._repository.common) if self._repository else ()
        local = {f"{folder}/{name}" for folder in own for name in ("config", "config.worktree")}
        for origin, setting in zip(fields[0::2], fields[1::2], strict=False):
            if path := origin.partition(":")[2]:
                self.refuse_open(path := os.path.join("/", path))
            key, _, value = setting.partition("\n")
            found.append(UsersSetting(key, value, os.path.normpath(path) in local))
        return tuple(found)

    def setting(self, *keys: str) -> str:
        """The last value of any of these keys, or nothing."""
        return next((it.value for it in reversed(self.git_config) if it.key in keys), "")
