"""Shims on a Mac: programs that are first on PATH, and ask the supervisor before they become the real one.

Without the gate they carry the command rules that Seatbelt cannot see. Git has one in any case, since
Seatbelt keeps its config read-only.
"""

import mmap
import os
import re
import shlex
import shutil
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from fsguard.macos.launch import folders
from fsguard.macos.launch.helper import MacHelper
from fsguard.macos.seatbelt import programs
from fsguard.macos.seatbelt.profile import Needs
from fsguard.macos.seatbelt.spelling import respell
from fsguard.macos.system import System
from fsguard.macos.wall import SeatbeltWall
from fsguard.programs import HostProgramReader
from fsguard.rules import changes, globs
from fsguard.rules.commands import ANY_PROGRAM, CommandPolicy, CommandRule, Invocation, parse_command_rule
from fsguard.rules.paths import FilePolicy, PathRule
from fsguard.rules.policy import Policy
from fsguard.rules.projects import DEPENDENCIES
from fsguard.wall import Command, Uptake
from pinfold.hostile import entered
from pinfold.policy.compile.git import find_repository

_SIGNATURE = {"team_id", "signing_id", "platform"}
_BUILT_BY_GO = b"\xff Go buildinf:"
_FIRST = "case $PATH in {0}:*) ;; *) PATH={0}:$PATH ;; esac\n"
_ZSH_FILES = (".zshenv", ".zprofile", ".zshrc", ".zlogin")
# Apple's /etc/zshrc puts it in ZDOTDIR, which is read-only here.
_ZSH_HISTORY = "[[ $HISTFILE != $ZDOTDIR/* ]] || HISTFILE=~/.zsh_history\n"


class ShimPlan(NamedTuple):
    """How a run without a gate keeps its command rules.

    `commands` are what Seatbelt enforces. `judged` maps each program that has a shim to its real path, if
    that is closed to a direct start. Of the other rules, the `widened` are denials of a whole place, the
    `idle` name a program that is not on PATH, and the `lost` cannot be kept at all.
    """

    commands: CommandPolicy
    judged: Mapping[str, str]
    shimmed: Sequence[CommandRule] = ()
    widened: Sequence[CommandRule] = ()
    idle: Sequence[CommandRule] = ()
    lost: Sequence[CommandRule] = ()


def can_run_shims(commands: CommandPolicy) -> bool:
    python = os.path.realpath(sys.executable)
    needed = (("sh",), b"/bin/sh"), (("python", "python3", os.path.basename(python)), os.fsencode(python))
    return all(
        commands.decide(Invocation(names, path, sha256="")).action == "allow" for names, path in needed
    )


def _is_script(path: str) -> bool:
    return HostProgramReader().head(os.fsencode(path)).startswith(b"#!")


def _runs_anywhere(path: str) -> bool:
    """Whether a copy of a binary does as the original does, as one that Go has built does.

    Others may find their libraries and data by their own place, and so does Go's own toolchain.
    """
    if os.path.isdir(f"{os.path.dirname(path)}/../pkg/tool"):
        return False
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content.find(_BUILT_BY_GO) >= 0
    except (OSError, ValueError):
        return False


def _file_to_close(name: str, path: str) -> str:
    """A shim hands a closed script to its interpreter, and starts a copy of a closed binary."""
    real = os.path.realpath(path)
    return (
        real if os.path.basename(real).startswith(name) and (_is_script(real) or _runs_anywhere(real)) else ""
    )


def plan_shims(commands: CommandPolicy, search_path: str, asks: bool, temp: str) -> ShimPlan:
    """Divides the command rules between Seatbelt and the shims.

    `temp` is the folder that holds all runs' own. Unless the run `asks`, a question is a denial.
    """
    rules = programs.unenforced(commands, programs.find_links(commands, search_path), asks)
    rules = [it for it in rules if it.origin != "baseline" or can_run_shims(commands)]
    refusals = [it for it in rules if it.action != "allow"]
    widened = [it for it in refusals if it.program == ANY_PROGRAM and (it.path or it.is_program_only)]
    named = [it for it in rules if it.program != ANY_PROGRAM and _SIGNATURE.isdisjoint(dict(it.facts))]
    found = {it.program: path for it in named if (path := shutil.which(it.program, path=search_path))}
    yours = {it.program for it in refusals if it.origin != "baseline"}
    judged = {name: _file_to_close(name, path) if name in yours else "" for name, path in found.items()}
    published = folders.name_folders(temp, "*").published

    def lowered(group: Sequence[CommandRule]) -> list[CommandRule]:
        kept = [
            it._replace(options=frozenset(), operands=(), facts=())
            for it in group
            if it.is_program_only or it in widened
        ]
        kept = [
            it._replace(action="allow") if it.action == "ask" and it in named and it.program in judged else it
            for it in kept
        ]
        closed = {it.program for it in kept if it.action != "allow"} & {ANY_PROGRAM, *judged}
        return kept + [
            parse_command_rule("allow", shlex.quote(it), "built-in", path=published) for it in sorted(closed)
        ]

    reason = "it is started by its name on PATH, so that its arguments can be judged"
    files = [
        parse_command_rule("deny", ANY_PROGRAM, "built-in", reason, path=globs.escape(os.fsencode(it)))
        for it in sorted(filter(None, judged.values()))
    ]
    return ShimPlan(
        CommandPolicy(lowered(commands.rules), [*map(lowered, commands.vetoes), *[files] * bool(files)]),
        judged,
        [it for it in named if it.program in judged],
        widened,
        [it for it in named if it.program not in judged and not it.is_program_only],
        [it for it in refusals if it not in named and it not in widened],
    )


def _monitoring(workspace: str, published: str) -> Iterator[str]:
    """Git's settings that have it call the monitor in the workspace's repositories, and not in a test's."""
    own = find_repository(workspace)
    for folder in (f"{workspace}/", *((own.common, f"{own.common}/") if own else ())):
        key = "includeIf.gitdir/i:" + re.sub(r"[][*?\\]", r"\\\g<0>", folder) + ".path"
        yield "=".join("'" + it.replace("'", "'\\''") + "'" for it in (key, f"{published}/monitor.config"))


class ShimmedWall(SeatbeltWall):
    """The wall of macOS with its shims. It is given the whole policy, and hands Seatbelt its part."""

    def __init__(
        self,
        policy: Policy,
        needs: Needs,
        terminal: str | None,
        system: System,
        keeper_command: Sequence[str],
        gate: MacHelper | None,
        asks: bool,
    ) -> None:
        self._asks, self._temp, self._commands = asks, system.temp, policy.commands
        plan = self._shim_plan(policy.commands, needs.search_path, bool(gate))
        super().__init__(
            policy._replace(commands=plan.commands), needs, terminal, system, keeper_command, gate
        )
        self._published, self._closed = os.fsdecode(self._plan.folders.published), plan.judged
        self._folder = f"{self._published}/shims"
        self._copying = threading.Lock()
        os.mkdir(self._folder)
        for name in ("shim.py", "git_shim.py", "git_drafts.py", "git_checkout.py"):
            shutil.copyfile(f"{os.path.dirname(__file__)}/../inside/{name}", f"{self._published}/{name}")
        # A login shell puts the system's folders first on PATH. These start-up files come after that.
        first = _FIRST.format(shlex.quote(self._folder))
        self._write("first.sh", first)
        for name in _ZSH_FILES:
            self._write(name, _ZSH_HISTORY + f"[ ! -r ~/{name} ] || . ~/{name}\n{first}")
        self._publish_shims(plan)
        self._monitoring = list(_monitoring(os.fsdecode(policy.files.workspace), self._published))

    @property
    def scratch(self) -> tuple[bytes, ...]:
        """The folders in which the profile does not protect git's files."""
        return (self._plan.folders.temp, *self._plan.needs.scratch)

    @property
    def files(self) -> FilePolicy:
        """The path rules as this Mac spells them. No repository in a scratch folder counts as vetted."""
        files, scratch = self._policy.files, map(respell, self.scratch)
        unvetted = [
            PathRule("deny_write", globs.escape(it) + b"/**/.git/config", "scratch", "built-in")
            for it in scratch
        ]
        return FilePolicy(files.mode, files.workspace, files.rules, (*files.vetoes, unvetted), fold_case=True)

    def is_protected(self, path: bytes) -> bool:
        """Whether the profile keeps a file from being written."""
        if any(globs.within(path, respell(it)) for it in self.scratch):
            return False
        if changes.write_verdict(self._policy.files, path).action != "allow":
            return True
        is_older = any(globs.within(path, respell(it)) for it in self._plan.subfolders)
        vetting = self._at_launch.files.decide("write", path).vetting
        is_setting = bool(vetting and vetting.is_project_setting and vetting.format != "package-json")
        return is_older and is_setting and DEPENDENCIES.isdisjoint(path.split(b"/"))

    def open_binary(self, path: str) -> None:
        """Copies a closed binary to where its shim starts it, at its first use and after a change."""
        copy = f"{self._published}/copies{path}"
        if path not in self._closed.values() or _is_script(path):
            return
        if self._policy.files.decide("read", respell(os.fsencode(path))).action != "allow":
            return
        with self._copying:
            if not os.path.exists(copy) or os.stat(copy).st_ctime_ns <= os.stat(path).st_ctime_ns:
                os.makedirs(os.path.dirname(copy), exist_ok=True)
                # The tree may be able to replace it, as with a link to a file that it cannot read.
                with entered(os.path.dirname(path)) as folder:
                    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
                    source = os.open(os.path.basename(path), flags, dir_fd=folder)
                with open(source, "rb") as original, open(draft := f"{copy}.draft", "wb") as file:
                    shutil.copyfileobj(original, file)
                os.chmod(draft, 0o755)
                os.replace(draft, copy)

    def spawn(self, command: Command, streams: Sequence[int]) -> None:
        variables = {"BASH_ENV": f"{self._published}/first.sh", "ZDOTDIR": self._published}
        variables |= {
            **command.environment,
            "PATH": f"{self._folder}:{command.environment.get('PATH', os.defpath)}",
        }
        given = command.environment.get("GIT_CONFIG_PARAMETERS", "")
        variables["GIT_CONFIG_PARAMETERS"] = " ".join([*self._monitoring, given]).strip()
        program, arguments = command.arguments[0], command.arguments
        name = os.path.basename(program)
        is_named = any(
            it.program == name
            for group in (self._commands.rules, *self._commands.vetoes)
            for it in group
            if not it.is_program_only
        )
        is_there = name != program and os.access(os.path.join(command.folder, program), os.X_OK)
        if is_there and not self._gate and (is_named or name in self._closed):
            arguments = (f"{self._published}/shim", self._closed.get(name, ""), *arguments)
        super().spawn(command._replace(environment=variables, arguments=arguments), streams)

    def update(self, policy: Policy) -> Uptake:
        plan = self._shim_plan(policy.commands, self._plan.needs.search_path, bool(self._gate))
        self._commands = policy.commands
        self._publish_shims(plan)
        uptake = super().update(policy._replace(commands=plan.commands))
        return "part" if plan.lost else uptake

    def _shim_plan(self, commands: CommandPolicy, search_path: str, gated: bool) -> ShimPlan:
        return ShimPlan(commands, {}) if gated else plan_shims(commands, search_path, self._asks, self._temp)

    def _publish_shims(self, plan: ShimPlan) -> None:
        """A shim stays for the run, since the file that the profile has closed stays closed."""
        python = shlex.join([os.path.realpath(sys.executable), "-ISB", f"{self._published}/shim.py"])
        start = f'#!/bin/sh\nexec {python} "${{LC_CTYPE+=$LC_CTYPE}}"'
        judge = "judge" + ",digest" * self._commands.needs_digest
        duties = dict.fromkeys((*self._closed, *plan.judged), judge)
        if can_run_shims(self._commands) and shutil.which("git", path=self._plan.needs.search_path):
            duties["git"] = f"{duties.get('git', '')},git"
            self._write("monitor", f"{start} git,monitor {shlex.quote(self._closed.get('git', ''))} git\n")
            self._write("monitor.config", f"[core]\nfsmonitor = {self._published}/monitor\n")
        self._write("shim", f'{start} {judge} "$@"\n')
        for name, duty in duties.items():
            self._write(
                f"shims/{name}", f'{start} {shlex.join([duty, self._closed.get(name, ""), name])} "$@"\n'
            )

    def _write(self, name: str, text: str) -> None:
        with open(draft := f"{self._published}/draft", "wb") as file:
            file.write(os.fsencode(text))
        os.chmod(draft, 0o555)
        os.replace(draft, f"{self._published}/{name}")
