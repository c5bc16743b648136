"""Checks a settings file against one table, which also says what becomes of each key."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from egress.rules.hosts import parse_name_pattern
from pinfold.errors import PinfoldError
from pinfold.policy import keys
from pinfold.policy.keys import Reader, boolean, list_of, one_of, read_fields, string, word
from pinfold.policy.layers import decode

SrtValues = dict[str, Any]


class Unenforceable(PinfoldError):
    """The settings have a restriction, or what may be one, that pinfold cannot enforce."""


class SrtKey(NamedTuple):
    """One row of `KEYS`: how a key of srt's is read, and what becomes of it.

    A "mapped" key is translated, or asks for what pinfold does anyway. If one of the others is set, it is
    "ignored" or "withheld" with a note, or stops the run as "unenforceable".
    """

    read: Reader
    fate: Literal["mapped", "ignored", "withheld", "unenforceable"] = "mapped"
    advice: str = ""


class SrtPath(NamedTuple):
    """An entry of a path list. In a `literal` one, wildcards are plain characters."""

    text: str
    literal: bool = False


class SrtRequest(NamedTuple):
    """An entry of a request list: `host/path`. It is `conditional` if it has `when` or `unless`."""

    target: str
    reason: str = ""
    conditional: bool = False


def anything(value: object) -> object:
    return value


def table(value: object) -> Mapping[str, object]:
    if not isinstance(value, dict):
        raise keys.mismatch("an object", value)
    return value


def record(*required: str, **readers: Reader) -> Reader:
    def read(value: object) -> SrtValues:
        fields = read_fields(table(value), readers)
        if missing := [name for name in required if name not in fields]:
            raise ValueError(f"an entry needs `{missing[0]}`")
        return fields

    return read


def allowed_domain(value: object) -> str:
    text = word(value)
    if re.fullmatch(r"\*(\.[^.:]*)?(:.*)?", text) or "/" in text:
        raise ValueError(f"`{text}` is not valid in srt either: name a host, or `*.` and two labels or more")
    return text


def path(value: object) -> SrtPath:
    if not isinstance(value, dict):
        return SrtPath(word(value))
    fields = record("path", "literal", path=word, literal=boolean)(value)
    return SrtPath(fields["path"], fields["literal"])


def requests(value: object) -> tuple[SrtRequest, ...]:
    def targets(value: object) -> tuple[str, ...]:
        return tuple(map(word, value)) if isinstance(value, list) else (word(value),)

    read = record("path", path=targets, reason=string, when=anything, unless=anything, yesLasts=string)
    entries = list_of(lambda entry: read(entry if isinstance(entry, dict) else {"path": entry}))(value)
    return tuple(
        SrtRequest(target, fields.get("reason", ""), "when" in fields or bool(fields.get("unless")))
        for fields in entries
        for target in fields["path"]
    )


def reasons(value: object) -> SrtValues:
    return read_fields(table(value), dict.fromkeys(table(value), string))


def tls_termination(value: object) -> SrtValues:
    """Only `excludeDomains` has a meaning here. The rest is kept, to be named in a note."""
    readers = {**dict.fromkeys(table(value), anything), "excludeDomains": list_of(excluded_domain)}
    return read_fields(table(value), readers)


def excluded_domain(value: object) -> str:
    return parse_name_pattern(allowed_domain(value))


def excluded_domains(values: SrtValues) -> list[str]:
    """The normalised names and `*.name` patterns whose TLS connections must not be inspected."""
    return list(values.get("network.tlsTerminate", {}).get("excludeDomains", ()))


def credentials(naming: str, read_name: Reader) -> Reader:
    details = ("extract", "onExtractNoMatch", "decode", "maskClaims", "maskDuplicates")
    readers = {naming: read_name, "mode": one_of("deny", "mask"), "injectHosts": list_of(word)}
    return list_of(record(naming, "mode", **readers, **dict.fromkeys(details, anything)))


REQUEST_LISTS = ("allowRead", "allowWrite", "askRead", "askWrite", "denyRead", "denyWrite")
HOST_LISTS = ("allowedDomains", "deniedDomains", "deniedDomainReasons", "deniedResolvedAddresses")
IGNORED = SrtKey(anything, "ignored")
DEFAULT = SrtKey(one_of("deny", "allow"))
PATHS = SrtKey(list_of(path))

KEYS: dict[str, SrtKey] = {
    "default": DEFAULT,
    "network.default": SrtKey(one_of("deny")),
    "network.allowedDomains": SrtKey(list_of(allowed_domain)),
    "network.deniedDomains": SrtKey(list_of(word)),
    "network.deniedDomainReasons": SrtKey(reasons),
    "network.deniedResolvedAddresses": SrtKey(list_of(word)),
    "network.strictAllowlist": SrtKey(boolean),
    **{f"network.{name}": SrtKey(requests) for name in REQUEST_LISTS},
    "network.allowUnixSockets": SrtKey(list_of(word)),
    "network.allowLocalBinding": SrtKey(boolean),
    "network.allowLocalPorts": SrtKey(list_of(keys.port)),
    "network.httpProxyPort": SrtKey(keys.port),
    "network.socksProxyPort": SrtKey(keys.port),
    "network.parentProxy": SrtKey(record(http=word, https=word, noProxy=string)),
    "network.tlsTerminate": SrtKey(tls_termination),
    "network.requireHostMatch": SrtKey(boolean),
    "network.allowAllUnixSockets": SrtKey(boolean, "withheld", "List each socket in allowUnixSockets."),
    "network.allowMachLookup": SrtKey(list_of(word), "withheld"),
    "network.allowPlaintextHeaderSet": IGNORED,
    "network.ambiguousRequestTarget": IGNORED,
    "network.mitmProxy": SrtKey(
        anything, "unenforceable", "A proxy on a TCP port can be named in parentProxy."
    ),
    "network.filterRequest": SrtKey(anything, "unenforceable"),
    "network.ruleCallbacks": SrtKey(anything, "unenforceable"),
    "network.stripResponseHeaders": SrtKey(list_of(word), "unenforceable"),
    "network.refuseOpaqueTunnels": SrtKey(boolean, "unenforceable"),
    "filesystem.default": DEFAULT,
    "filesystem.disabled": SrtKey(boolean),
    "filesystem.denyRead": PATHS,
    "filesystem.allowRead": PATHS,
    "filesystem.allowWrite": PATHS,
    "filesystem.denyWrite": PATHS,
    "filesystem.allowGitConfig": SrtKey(boolean),
    "credentials.files": SrtKey(credentials("path", word)),
    "credentials.envVars": SrtKey(credentials("name", keys.variable_name)),
    "credentials.allowPlaintextInject": SrtKey(boolean, "withheld", "Secrets are sent over TLS only."),
    "credentials.awsPairs": SrtKey(anything, "withheld", "Requests to AWS are not signed again."),
    "credentials.sigv4": IGNORED,
    "git.safeDirectories": SrtKey(list_of(word)),
    "mandatoryDenySearchDepth": SrtKey(lambda value: min(int(keys.port(value)), 10)),
    "allowPty": SrtKey(boolean),
    "allowNestedUserNamespaces": SrtKey(boolean, "withheld"),
    "allowAppleEvents": SrtKey(boolean, "withheld"),
    "enableWeakerNetworkIsolation": SrtKey(boolean),
    "enableWeakerNestedSandbox": IGNORED,
    "ignoreViolations": IGNORED,
    **dict.fromkeys(("ripgrep", "seccomp", "bwrapPath", "socatPath", "javaAgentJarPath", "windows"), IGNORED),
}
SECTIONS = {key.partition(".")[0] for key in KEYS if "." in key}


def flatten(document: object, source: str, prefix: str = "") -> Iterator[tuple[str, object]]:
    if not isinstance(document, dict):
        raise PinfoldError(f"{source}: {prefix[:-1] or 'settings'}: {keys.mismatch('an object', document)}")
    for name, value in document.items():
        if not prefix and name in SECTIONS:
            yield from flatten(value, source, f"{name}.")
        elif not name.startswith(("$", "//", "_")):  # JSON has no comments, so people write keys like these.
            yield prefix + name, value


def read_settings(data: bytes, source: str) -> SrtValues:
    """Check a settings file, and give its values by dotted key.

    srt drops a key that it does not know. Here it is refused, as it may be a misspelt denial.
    """
    try:
        document = json.loads(decode(data, source))
    except (ValueError, RecursionError) as error:
        raise PinfoldError(f"{source}: not valid JSON: {error}") from None
    values = {}
    for key, value in flatten(document, source):
        if key not in KEYS:
            raise Unenforceable(f"{source}: {about_unknown(key, 'sandbox' in document)}")
        try:
            values[key] = KEYS[key].read(value)
        except ValueError as error:
            raise PinfoldError(f"{source}: {key}: {error}") from None
        if KEYS[key].fate == "unenforceable" and values[key]:
            raise unenforceable(source, f"`{key}`", KEYS[key].advice)
    return values


def about_unknown(key: str, is_claudes: bool) -> str:
    if is_claudes:
        return "these are Claude Code's settings, not srt's. `pinfold init --from-srt` converts them."
    section = key.rpartition(".")[0]
    near = {it if section else it.partition(".")[0] for it in KEYS if it.startswith(section)}
    return f"unknown key `{key}`. {keys.suggest(key, near)}"


def unenforceable(source: str, what: str, advice: str = "") -> Unenforceable:
    return Unenforceable(f"{source}: pinfold cannot enforce {what}. {advice or 'Remove it to run without.'}")


def notes_on(values: SrtValues) -> Iterator[str]:
    stated = [key for key, value in values.items() if value]
    if ignored := [key for key in stated if KEYS[key].fate == "ignored"]:
        yield f"ignored, as pinfold has no use for them: {', '.join(ignored)}."
    for key in stated:
        if KEYS[key].fate == "withheld":
            yield f"{key} is not granted. {KEYS[key].advice}".rstrip()
