"""The flags that shape a policy, shared by every command that loads one."""

import argparse
from typing import NamedTuple

MODES = ("strict", "compat", "permissive")


class Options(NamedTuple):
    """Paths are relative to the current folder. An `env` entry is NAME, to pass it, or NAME=VALUE."""

    config: str | None = None
    presets: tuple[str, ...] = ()
    mode: str | None = None
    allow_hosts: tuple[str, ...] = ()
    allow_reads: tuple[str, ...] = ()
    allow_writes: tuple[str, ...] = ()
    env: tuple[str, ...] = ()
    accept_losses: tuple[str, ...] = ()


def add_policy_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("policy")
    group.add_argument("--config", metavar="FILE", help="use this file in place of the repository's")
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


def from_arguments(arguments: argparse.Namespace) -> Options:
    return Options(
        config=arguments.config,
        presets=tuple(arguments.preset),
        mode=arguments.mode,
        allow_hosts=tuple(arguments.allow_host),
        allow_reads=tuple(arguments.allow_read),
        allow_writes=tuple(arguments.allow_write),
        env=tuple(arguments.env),
        accept_losses=tuple(arguments.accept_loss),
    )
