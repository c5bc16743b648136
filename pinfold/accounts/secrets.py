"""Fetches the values of `[[secrets]]`. No error quotes a value, or anything that a command printed."""

import functools
import os
import re
import subprocess
from collections.abc import Callable, Mapping

from egress.inspect.secrets import stand_in
from egress.rules.accounts import CREDENTIAL_HEADERS, Account
from pinfold.accounts.outside import UsersPrograms
from pinfold.accounts.supply import Cached, Gathered, LaunchFacts, checked
from pinfold.errors import PinfoldError
from pinfold.policy.layers import read_file
from pinfold.policy.settings import SecretSource

COMMAND_SECONDS = 120


def from_variable(name: str, environ: Mapping[str, str]) -> bytes:
    if not environ.get(name):
        raise ValueError(f"${name} is not set. Set it, name a `file` or `command`, or add `optional = true`")
    return os.fsencode(environ[name])


def from_file(path: str) -> bytes:
    if (content := read_file(path)) is None:
        raise ValueError(f"there is no file {path}. Make it, or add `optional = true`")
    return content


def from_command(words: tuple[str, ...], environ: Mapping[str, str], is_open: Callable[[str], bool]) -> bytes:
    """Runs a secret's command, and gives its output.

    It runs outside the sandbox, so neither it nor what it finds by name may be the sandbox's to change.
    """
    programs = UsersPrograms(environ, is_open)
    program = programs.program(words[0])
    for path in filter(os.path.isfile, filter(os.path.isabs, words[1:])):
        programs.refuse_open(path)
    try:
        result = subprocess.run(
            [program, *words[1:]],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env=programs.environ,
            timeout=COMMAND_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise ValueError(f"`{words[0]}` gave no answer in {COMMAND_SECONDS} s") from None
    except OSError as error:
        raise ValueError(f"`{words[0]}` could not start: {error.strerror}") from None
    if result.returncode:
        raise ValueError(f"`{words[0]}` failed with status {result.returncode}. Run it yourself to see why")
    return result.stdout


def fetch(source: SecretSource, environ: Mapping[str, str], is_open: Callable[[str], bool]) -> str:
    """`is_open(path)` says whether the sandbox may change a path. Raises ValueError."""
    if source.command:
        value = from_command(source.command, environ, is_open)
    else:
        value = from_file(source.file) if source.file else from_variable(source.variable, environ)
    return checked(value.decode(errors="replace"))


def gather(launch: LaunchFacts) -> Gathered:
    """Each value is fetched now, so that a mistake stops the launch."""
    accounts, variables, known = [], {}, []
    for source in launch.settings.proxy.secrets:
        supply = Cached(functools.partial(fetch, source, launch.environ, launch.is_open), source.lifetime)
        try:
            known.append(supply(False))
        except ValueError as error:
            raise PinfoldError(f"{source.source}: the secret {source.variable}: {error}.") from None
        variables[source.variable] = inside = stand_in(source.variable, launch.salt, known[-1])
        headers = "|".join(map(re.escape, source.headers)) or CREDENTIAL_HEADERS
        accounts.append((Account(source.variable, source.hosts, inside, headers), supply))
    return Gathered(tuple(accounts), variables, known=tuple(known))
