"""Compiles `[registries]`: which files of the user's may name a registry. None is read here."""

import os
from collections.abc import Mapping, Sequence

from egress.rules.requests import parse_inspected_host
from fsguard.rules.paths import PRIVATE, FilePolicy
from pinfold.errors import PinfoldError
from pinfold.policy.compile.environment import offered
from pinfold.policy.compile.filesystem import PathCompiler
from pinfold.policy.compile.home import is_written, npm_settings
from pinfold.policy.layers import Layer, compile_entries
from pinfold.policy.settings import RegistrySources
from pinfold.policy.site import Site, within

KEY = "registries.settings"


def sources(
    site: Site,
    layers: Sequence[Layer],
    paths: PathCompiler,
    files: FilePolicy,
    environment: Mapping[str, str],
) -> RegistrySources:
    """The files and variables that may name the user's registries, and the `install_only` hosts."""

    def is_users_own(path: str) -> bool:
        """Not what a run or the repository could have written or linked to, nor what a person has hidden."""
        real = os.path.realpath(path)
        writing, reading = (files.decide(access, os.fsencode(real)) for access in ("write", "read"))
        if (writing.action != "deny" and writing is not PRIVATE) or within(real, site.workspace):
            return False
        return not paths.is_planted(path) and not (reading.action != "allow" and is_written(files, real))

    by_tool: dict[str, list[str]] = {}
    for layer in layers:
        for entry in layer.entries(KEY):
            if not (tool := entry.detail("tool")):
                raise PinfoldError(f'{layer.source}: {KEY}: `{entry.match}` needs a `tool`, such as "npm"')
            by_tool.setdefault(tool, []).extend(paths.existing(layer, KEY, entry.match))
    if "npm" in by_tool and (shared := npm_settings(environment)):
        by_tool["npm"].insert(0, shared)
    hosts = compile_entries(
        layers,
        "registries.install_only",
        lambda it, entry: parse_inspected_host(entry.match, it.source, True),
    )
    return RegistrySources(
        {tool: tuple(map(os.path.realpath, filter(is_users_own, found))) for tool, found in by_tool.items()},
        offered(layers, site.environ) if by_tool else {},
        tuple(host for _, host in hosts),
        tuple(layer.source for layer in layers if layer.builtin and layer.entries(KEY)),
    )
