"""Restates srt's settings in the keys of sandbox.toml.

In srt a denial beats any grant, while here the most specific rule wins. So the result is several documents,
each to be judged alone.
"""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from egress.rules.names import is_address, split_authority
from pinfold.errors import PinfoldError
from pinfold.policy.patterns import quote
from pinfold.policy.site import Site, within
from pinfold.srt import requests
from pinfold.srt.reading import SrtPath, SrtValues, excluded_domains, notes_on, unenforceable
from pinfold.srt.requests import any_port

PolicyDocument = dict[str, Any]

PROTECTED_FILES = (
    *(".bashrc", ".bash_profile", ".zshrc", ".zprofile", ".profile"),
    *(".gitconfig", ".gitmodules", ".ripgreprc", ".mcp.json"),
)
PROTECTED_FOLDERS = (".vscode", ".idea", ".claude/commands", ".claude/agents")
PROTECTED = "srt always protects it"


class Translation(NamedTuple):
    """srt's settings as three documents in the form of sandbox.toml, and notes for the user.

    `grants` also has the denials that a grant can make an exception to. Paths start at the current folder.
    """

    grants: PolicyDocument
    denials: PolicyDocument
    write_denials: PolicyDocument
    notes: list[str]


def absolute(text: str, site: Site) -> str:
    expanded = site.home + text[1:] if text.partition("/")[0] == "~" else text
    return os.path.normpath(os.path.join(site.cwd, expanded))


def spellings(path: SrtPath, site: Site) -> list[str]:
    """The entries of a policy that mean what this path means in srt.

    srt expands no variable, and a bare name does not float. A pattern is also the path that it spells.
    """
    text = path.text if path.text.partition("/")[0] in ("", "~", ".", "..") else f"./{path.text}"
    if path.literal:
        return [quote(text)]
    text = text.removesuffix("/**") or "/"
    if re.search(r"[^/*]\*\*+[^/*]", text):
        raise ValueError(f"`{path.text}`: write `**` at the start or the end of a name")
    pattern = re.sub(r"/\*\*+(?=[^/*])", "/**/*", re.sub(r"[\\$]", r"\\\g<0>", text))
    before_wildcard = re.sub(r"/[^/]*[*?].*", "", text)
    if "[" in before_wildcard and os.path.lexists(absolute(before_wildcard, site)):
        return [pattern, pattern.replace("[", "\\[")]
    return [pattern]


def paths(values: SrtValues, name: str, site: Site) -> list[str]:
    return [text for path in values.get(f"filesystem.{name}", ()) for text in spellings(path, site)]


def protected_below(folder: str, depth: int) -> Iterator[str]:
    """srt's protected names that exist in the folders below, as far down as srt looks for them."""
    if depth < 2 or not os.access(folder, os.R_OK | os.X_OK):
        return
    with os.scandir(folder) as entries:
        below = [it.path for it in entries if it.is_dir(follow_symlinks=False)]
    for child in (it for it in below if os.path.basename(it) not in ("node_modules", ".git")):
        candidates = (os.path.join(child, name) for name in (*PROTECTED_FILES, *PROTECTED_FOLDERS))
        yield from filter(os.path.lexists, candidates)
        yield from protected_below(child, depth - 1)


def always_protected(values: SrtValues, site: Site) -> list[dict[str, str]]:
    names = [*PROTECTED_FILES, *PROTECTED_FOLDERS]
    if os.path.isdir(os.path.join(site.cwd, ".git")):
        names += [".git/hooks"] if values.get("filesystem.allowGitConfig") else [".git/hooks", ".git/config"]
    if values.get("filesystem.allowWrite"):
        found = protected_below(site.cwd, values.get("mandatoryDenySearchDepth", 3))
        names += (os.path.relpath(path, site.cwd) for path in found)
    return [{"match": quote(f"./{name}"), "reason": PROTECTED} for name in names]


def add_files(result: Translation, values: SrtValues, site: Site) -> None:
    is_open = values.get("filesystem.default", values.get("default")) == "allow"
    result.grants["mode"] = "permissive" if is_open or values.get("filesystem.disabled") else "compat"
    if values.get("filesystem.disabled"):
        result.notes.append("filesystem.disabled: the baseline's hidden and protected paths still apply.")
        return
    reads, writes = paths(values, "allowRead", site), paths(values, "allowWrite", site)
    reopened = {absolute(text, site) for text in reads}
    hidden = [text for text in paths(values, "denyRead", site) if absolute(text, site) not in reopened]
    result.grants["filesystem"] = {"read": reads, "write": writes, "deny_read": hidden}
    files = values.get("credentials.files", ())
    result.denials["filesystem"] = {
        "deny_read": [text for file in files for text in spellings(SrtPath(file["path"]), site)],
        "deny_write": [
            *paths(values, "denyWrite", site),
            *([] if is_open else always_protected(values, site)),
        ],
    }
    if masked := [file["path"] for file in files if file["mode"] == "mask"]:
        result.notes.append(f"these files are hidden, not masked: {', '.join(masked)}.")


def add_hosts(result: Translation, values: SrtValues) -> None:
    allowed, reasons = values.get("network.allowedDomains", ()), values.get("network.deniedDomainReasons", {})
    ports = [f"localhost:{port}" for port in values.get("network.allowLocalPorts", ())]
    ranges = values.get("network.deniedResolvedAddresses", ())
    names = (split_authority(host)[0] for host in allowed)
    result.grants["network"] = {
        "allow": [*map(any_port, allowed), *ports],
        "deny": [f"[{block}]:*" if ":" in block else f"{block}:*" for block in ranges],
        # srt lets an allowed name resolve to a private address.
        "private": [name for name in names if is_name(name)],
    }
    denied = values.get("network.deniedDomains", ())
    result.denials["network"] = {
        "deny": [{"match": any_port(it), "reason": reasons.get(it, "")} for it in denied]
    }


def is_name(host: str) -> bool:
    return host != "localhost" and not is_address(host.strip("[]"))


def add_proxies(result: Translation, values: SrtValues, source: str) -> None:
    network, parent = result.grants["network"], values.get("network.parentProxy", {})
    urls = {parent[scheme] for scheme in ("http", "https") if scheme in parent}
    if port := values.get("network.httpProxyPort"):
        urls = {f"http://127.0.0.1:{port}"}
        result.notes.append("network.httpProxyPort: only allowed hosts are passed on to that proxy.")
    elif "network.socksProxyPort" in values:
        raise unenforceable(source, "`network.socksProxyPort`", "Name an HTTP proxy in httpProxyPort.")
    if len(urls) > 1:
        raise unenforceable(
            source, "two proxies in `network.parentProxy`", "Give http and https the same URL."
        )
    if urls:
        network["upstream"] = urls.pop()
    if parent.get("noProxy"):
        result.notes.append("network.parentProxy.noProxy is ignored. Set NO_PROXY instead.")
    terminating = values.get("network.tlsTerminate")
    if terminating is not None and values.get("network.requireHostMatch"):
        raise unenforceable(source, "`network.requireHostMatch` inside every TLS connection")
    if unused := [name for name in terminating or () if name != "excludeDomains"]:
        result.notes.append(f"ignored in network.tlsTerminate: {', '.join(unused)}.")


def add_variables(result: Translation, values: SrtValues, environ: Mapping[str, str]) -> None:
    denied, secrets = [], []
    exceptions = {"except": excluded} if (excluded := excluded_domains(values)) else {}
    for variable in values.get("credentials.envVars", ()):
        name, hosts = variable["name"], variable.get("injectHosts", values.get("network.allowedDomains", ()))
        hosts = [any_port(host) for host in hosts if is_name(split_authority(host)[0])]
        if variable["mode"] == "mask" and hosts and variable.keys().isdisjoint(("extract", "decode")):
            secrets.append({"env": name, "hosts": hosts, **exceptions, "optional": True})
            continue
        denied.append(name)
        if variable["mode"] == "mask":
            result.notes.append(f"${name} is withheld, as only a whole value for named hosts can be masked.")
    settings = {"SANDBOX_RUNTIME": "1"}
    count = environ.get("GIT_CONFIG_COUNT", "")
    for index, folder in enumerate(
        values.get("git.safeDirectories", ()), int(count) if count.isdecimal() else 0
    ):
        settings[f"GIT_CONFIG_KEY_{index}"] = "safe.directory"
        settings[f"GIT_CONFIG_VALUE_{index}"] = folder
        settings["GIT_CONFIG_COUNT"] = str(index + 1)
    result.grants.update(env={"pass": ["*"], "deny": denied, "set": settings}, secrets=secrets)


def translate_hosts(values: SrtValues) -> Translation:
    result = Translation({}, {}, {}, [])
    add_hosts(result, values)
    return result


def translate(values: SrtValues, source: str, site: Site) -> Translation:
    """All of srt's settings in the keys of sandbox.toml. Raises PinfoldError for a bad host or path."""
    result = translate_hosts(values)
    result.notes.extend(notes_on(values))
    try:
        tables = requests.tables(values, source)
        add_files(result, values, site)
    except ValueError as error:
        raise PinfoldError(f"{source}: {error}") from None
    result.grants["http"], result.denials["http"], result.write_denials["http"] = tables[:3]
    result.denials["network"]["deny"] += tables.denied_hosts
    result.grants["network"]["sockets"] = [
        text
        for path in values.get("network.allowUnixSockets", ())
        for text in spellings(SrtPath(path, True), site)
    ]
    add_proxies(result, values, source)
    add_variables(result, values, site.environ)
    hidden = result.grants.get("filesystem", {}).get("deny_read", ())
    if any(within("/etc/gitconfig", absolute(text, site)) for text in hidden):
        # srt shows a hidden folder as empty, and git stops at a system config that it is refused.
        result.grants["env"]["set"] |= {"GIT_CONFIG_NOSYSTEM": "1", "GIT_ATTR_NOSYSTEM": "1"}
    if values.get("enableWeakerNetworkIsolation"):
        result.grants["macos"] = {"allow": ["trustd"]}
    if values.get("network.strictAllowlist"):
        result.grants["approval"] = {"policy": "never"}
    return result
