"""The flags that shape a policy, shared by every command that loads one."""

import os
from typing import TYPE_CHECKING, Literal, NamedTuple

from pinfold.errors import PinfoldError

if TYPE_CHECKING:
    import argparse

MODES = ("strict", "compat", "permissive")
LARGEST_SRT_FILE = 16 << 20
# Each a key of the policy, and an entry for its list.
Granted = tuple[tuple[str, str], ...]
# How far a run has taken up a changed policy: as far as its wall has, or not at all.
Reload = Literal["whole", "but programs", "part", "unconfirmed", "other workspace", "other proxy"]
RELOADS: dict[Reload, str] = {
    "whole": "applied",
    "but programs": "applied, but a program in a path that was just opened can start only in the next run",
    "part": "some of the change needs a restart",
    "unconfirmed": "the gate has not taken it up yet. If a question is waiting, it does so after the answer",
    "other workspace": "the workspace or the mode has changed, which needs a restart",
    "other proxy": (
        "the inspected hosts, the secrets or the upstream proxy have changed, which needs a restart"
    ),
}


class SrtFile(NamedTuple):
    """A file of srt's settings, as bytes.

    It is read once, as srt reads it, so it may be a pipe or be removed during the run.
    """

    path: str
    data: bytes


class Options(NamedTuple):
    """The policy's flags as plain data, which the API can send to its supervisor.

    Paths are relative to the current folder. An `env` entry is NAME, to pass it, or NAME=VALUE.

    `srt_update` is the latest line from --control-fd. `granted` is what the user has allowed for one run.
    """

    config: str | None = None
    presets: tuple[str, ...] = ()
    mode: str | None = None
    allow_hosts: tuple[str, ...] = ()
    allow_reads: tuple[str, ...] = ()
    allow_writes: tuple[str, ...] = ()
    env: tuple[str, ...] = ()
    accept_losses: tuple[str, ...] = ()
    srt: SrtFile | None = None
    srt_update: bytes | None = None
    granted: Granted = ()

    def with_home_open(self) -> "Options":
        """A closed home needs no list of secrets in it. With these options, the rules name them again."""
        return self._replace(allow_reads=(*self.allow_reads, "~"))

    @property
    def has_srt_data(self) -> bool:
        return self.srt is not None or self.srt_update is not None


def read_srt_file(path: str) -> SrtFile:
    try:
        with open(path, "rb") as file:
            data = file.read(LARGEST_SRT_FILE + 1)
    except OSError as error:
        raise PinfoldError(f"cannot read the srt settings {path}: {error.strerror}") from None
    if len(data) > LARGEST_SRT_FILE:
        raise PinfoldError(f"{path}: srt settings are limited to {LARGEST_SRT_FILE >> 20} MiB.")
    return SrtFile(os.path.abspath(path), data)


def add_policy_arguments(parser: "argparse.ArgumentParser") -> None:
    group = parser.add_argument_group("policy")
    group.add_argument("--config", metavar="FILE", help="use this file in place of the repository's")
    group.add_argument("-s", "--settings", metavar="FILE", help="the same for a JSON file of srt's settings")
    group.add_argument("--mode", choices=MODES, help="what is open where no rule applies")
    for flag, placeholder, summary in (
        ("--preset", "NAME", "add a preset"),
        ("--allow-host", "HOST", "allow a host"),
        ("--allow-read", "PATH", "allow reading a path"),
        ("--allow-write", "PATH", "allow writing a path"),
        ("--env", "NAME[=VALUE]", "pass or set a variable"),
        ("--accept-loss", "NAME", "run although this machine cannot keep the named promise"),
    ):
        group.add_argument(flag, metavar=placeholder, action="append", default=[], help=summary)


def from_arguments(arguments: "argparse.Namespace") -> Options:
    if None not in (arguments.config, arguments.settings):
        raise PinfoldError("--config and --settings each replace the repository's policy. Give one.")
    return Options(
        srt=None if arguments.settings is None else read_srt_file(arguments.settings),
        config=arguments.config,
        presets=tuple(arguments.preset),
        mode=arguments.mode,
        allow_hosts=tuple(arguments.allow_host),
        allow_reads=tuple(arguments.allow_read),
        allow_writes=tuple(arguments.allow_write),
        env=tuple(arguments.env),
        accept_losses=tuple(arguments.accept_loss),
    )
