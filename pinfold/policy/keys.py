"""The keys of a policy file: how each is read, and what a change to it means for trust.

A new key is one row of `KEYS`. Readers raise ValueError, and the caller adds the file and the key.
"""

import contextlib
import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

from fsguard.rules.vetting import FORMATS, KEYED_FORMATS
from pinfold.policy.options import MODES

VERSION = 1
ACTIONS = ("allow", "ask", "deny")
TARGET_KINDS = ("host", "read", "write", "exec", "http", "push")
FORBIDDABLE = (
    *("accept-loss", "learn", "macos-allow", "public-ranges", "questions", "sockets"),
    *("git-sign", "git-ssh", "grant", "log"),  # The requests of `pinfold.requests.table`.
    *("editor", "open-url", "paste"),  # Those for the desktop.
    *("exec", "git-config", "git-look"),  # Those of the shims on a Mac.
    *("gh", "git-https"),  # The user's own credentials at a forge.
)
# "plain" is copied as it is. The others are the readers of `pinfold.home.masking`.
COPY_FORMATS = (
    *("plain", "dotenv", "git-config", "go-env", "ini", "json", "maven", "netrc", "npmrc", "properties"),
    *("shell", "toml", "yaml", "yarnrc"),
)
# The readers of `pinfold.accounts.registries`.
REGISTRY_TOOLS = (
    *("bun", "cargo", "go", "maven", "netrc", "npm", "pip", "pnpm", "poetry", "uv", "yarn", "yarn1"),
)
SESSION_FORMATS = ("claude-code", "codex", "gemini-cli", "opencode")

Reader = Callable[[object], Any]


SIZES = {"K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}
_MOST_PROCESSES = 1 << 22  # The kernel's own bound on `pids.max`.


def read_size(value: object) -> int:
    found = isinstance(value, str) and re.fullmatch(r"([0-9]{1,6}(?:\.[0-9]+)?)([KMGT])(?:i?B)?", value)
    if not found or not float(found[1]):
        raise ValueError(f'expected a size above zero, such as "500K", "512M" or "8G", found {value!r}')
    return max(1, int(float(found[1]) * SIZES[found[2]]))


def read_count(value: object) -> int:
    if type(value) is not int or not 0 < value <= _MOST_PROCESSES:
        raise ValueError(f"expected a number from 1 to {_MOST_PROCESSES}, without quotes, found {value!r}")
    return value


class Entry(NamedTuple):
    """One member of a list or table. `details` holds its further fields, sorted by name."""

    match: str
    reason: str = ""
    details: tuple[tuple[str, Any], ...] = ()

    def detail(self, name: str) -> Any:
        return dict(self.details).get(name) if self.details else None


class PolicyKey(NamedTuple):
    """One row of `KEYS`: how a key is read, and what a change to it means for trust.

    The entries of all layers add up, but of a "setting" the last layer's value wins. A "question" can take
    the place of a grant or of a denial, so both adding and dropping one can widen. `order` lists a setting's
    values from narrow to wide. `only` names the one file where the key is valid.
    """

    read: Reader
    effect: Literal["grant", "question", "denial", "setting"]
    order: tuple[object, ...] = ()
    only: Literal["user", "managed"] | None = None


def suggest(word: str, choices: Iterable[str]) -> str:
    import difflib  # Only an error pays for it.

    listed = {choice.lower(): choice for choice in sorted(choices)}
    if nearest := difflib.get_close_matches(word.lower(), listed, n=1):
        return f"Did you mean `{listed[nearest[0]]}`?"
    return f"The choices are: {', '.join(listed.values())}."


def mismatch(wanted: str, value: object) -> ValueError:
    kinds: dict[type, str] = {list: "a list", dict: "a table", bool: str(value).lower(), str: f'"{value}"'}
    return ValueError(f"expected {wanted}, found {kinds.get(type(value), value)}")


def string(value: object) -> str:
    if not isinstance(value, str):
        raise mismatch("text in quotes", value)
    if "\0" in value:
        raise ValueError("text cannot hold a NUL character")
    return value


def word(value: object) -> str:
    text = string(value)
    if not text.strip():
        raise ValueError("an entry cannot be empty")
    if text != text.strip():
        raise ValueError(f'"{text}" starts or ends with a space: write "{text.strip()}"')
    return text


def boolean(value: object) -> bool:
    if not isinstance(value, bool):
        raise mismatch("true or false, without quotes", value)
    return value


def version(value: object) -> int:
    if type(value) is int and value > VERSION:
        raise ValueError(f"the file is for a newer pinfold (format {value}). Upgrade pinfold.")
    if type(value) is not int or value != VERSION:
        raise mismatch(f"the number {VERSION}", value)
    return value


def duration(value: object) -> float:
    found = isinstance(value, str) and re.fullmatch(r"([0-9]{1,6}(?:\.[0-9]+)?)([smh])", value)
    if not found or not float(found[1]):
        raise mismatch('a time above zero, such as "30s", "2m" or "1h"', value)
    return float(found[1]) * {"s": 1, "m": 60, "h": 3600}[found[2]]


def port(value: object) -> str:
    if type(value) is not int or not 0 < value < 65536:
        raise mismatch("a port from 1 to 65535, without quotes", value)
    return str(value)


def port_range(entry: int | str) -> range:
    """The ports that an entry of `network.expose` covers."""
    first, _, last = str(entry).replace("*", "1-65535").partition("-")
    return range(int(first), int(last or first) + 1)


def ports(value: object) -> str:
    is_range = isinstance(value, str) and re.fullmatch(r"\*|[0-9]{1,5}-[0-9]{1,5}", value)
    found = port_range(str(value)) if is_range or (type(value) is int and value > 0) else range(0)
    if not 0 < found.start < found.stop <= 65536:
        raise mismatch('a port from 1 to 65535 without quotes, a range such as "3000-3010", or "*"', value)
    return str(value)


def collector(value: object) -> str:
    if not re.fullmatch(r"https?://[^/@?#\s]+(/[^?#\s]*)?", url := string(value)):
        raise ValueError('expected a URL with no password or query, such as "http://collector.example:4318"')
    return url


def variable_name(value: object) -> str:
    name = word(value)
    if "=" in name:
        raise ValueError(f'"{name}" is not the name of a variable; a value belongs in env.set')
    return name


def home_file(value: object) -> str:
    if not re.fullmatch(r"~/\.[\w-]+(/\.?[\w-][\w.-]*)+", path := string(value)):
        raise ValueError(
            f'expected a file in a dot-folder of `~`, such as "~/.agent/AGENTS.md", found "{path}"'
        )
    return path


def one_of(*choices: str) -> Reader:
    def read(value: object) -> str:
        if (text := string(value)) not in choices:
            raise ValueError(f'"{text}" is not a valid value. {suggest(text, choices)}')
        return text

    return read


def list_of(read_item: Reader) -> Reader:
    def read(value: object) -> tuple[Any, ...]:
        if not isinstance(value, list):
            raise mismatch("a list in [brackets]", value)
        return tuple(map(read_item, value))

    return read


def read_fields(table: Mapping[str, object], readers: Mapping[str, Reader]) -> dict[str, Any]:
    fields = {}
    for name, value in table.items():
        if name not in readers:
            raise ValueError(f"an entry has no field `{name}`. {suggest(name, readers)}")
        try:
            fields[name] = readers[name](value)
        except ValueError as error:
            raise ValueError(f"`{name}`: {error}") from None
    return fields


def entries(read_match: Reader = word, **details: Reader) -> Reader:
    """A reader for a list whose members are strings, or tables with `match`, `reason` and `details`."""

    def read(value: object) -> Entry:
        if not isinstance(value, dict):
            return Entry(read_match(value))
        fields = read_fields(value, {"match": read_match, "reason": string, **details})
        if "match" not in fields:
            raise ValueError('an entry written as a table needs `match`, as in { match = "..." }')
        if ("keys" in fields) != (fields.get("vet") in KEYED_FORMATS):
            raise ValueError(
                f"`keys` goes with these values of `vet`, which need it: {', '.join(KEYED_FORMATS)}"
            )
        return Entry(fields.pop("match"), fields.pop("reason", ""), tuple(sorted(fields.items())))

    return list_of(read)


def protected_entries(value: object) -> tuple[Entry, ...]:
    """An entry with `names` stands for one at each of them, beneath its `match`."""
    found = []
    for entry in entries(vet=one_of(*FORMATS), keys=list_of(word), names=list_of(word))(value):
        details = tuple(it for it in entry.details if it[0] != "names")
        paths = [f"{entry.match}/{name}" for name in entry.detail("names") or ()] or [entry.match]
        found += [Entry(path, entry.reason, details) for path in paths]
    return tuple(found)


def pairs(read_name: Reader) -> Reader:
    def read(table: object) -> tuple[Entry, ...]:
        if not isinstance(table, dict):
            raise mismatch('a table such as { "NAME" = "value" }', table)
        if dotted := [name for name, value in table.items() if isinstance(value, dict)]:
            raise ValueError(f"`{dotted[0]}` holds a table; a name with dots in it goes in quotes")
        values = read_fields(table, dict.fromkeys(table, string))
        return tuple(Entry(read_name(name), "", (("value", value),)) for name, value in values.items())

    return read


def expectation(table: object) -> tuple[Entry, ...]:
    """One entry for each target of an [[expect]] table."""

    def targets(value: object) -> tuple[str, ...]:
        return tuple(map(word, value)) if isinstance(value, list) else (word(value),)

    if not isinstance(table, dict):
        raise mismatch("a table, written [[expect]]", table)
    readers = {**dict.fromkeys(TARGET_KINDS, targets), "verdict": one_of(*ACTIONS), "reason": string}
    fields = read_fields(table, readers)
    if "verdict" not in fields:
        raise ValueError('an entry needs a `verdict`: "allow", "ask" or "deny"')
    if fields.keys().isdisjoint(TARGET_KINDS):
        raise ValueError('an entry needs a `host`, `read`, `write` or `exec`, as in read = "~/.aws"')
    return tuple(
        Entry(target, fields.get("reason", ""), (("kind", kind), ("verdict", fields["verdict"])))
        for kind in TARGET_KINDS
        for target in fields.get(kind, ())
    )


def expectations(tables: object) -> tuple[Entry, ...]:
    if not isinstance(tables, list):
        raise mismatch("a list of tables, each written [[expect]]", tables)
    return tuple(entry for table in tables for entry in expectation(table))


def tables(name: str, read_table: Callable[[Mapping[str, object]], Iterable[Entry]]) -> Reader:
    def read(value: object) -> tuple[Entry, ...]:
        if not isinstance(value, list) or not all(isinstance(table, dict) for table in value):
            raise mismatch(f"a list of tables, each written [[{name}]]", value)
        return tuple(entry for table in value for entry in read_table(table))

    return read


def request_entries(table: Mapping[str, object]) -> Iterable[Entry]:
    """One entry for each rule. Unless the table only denies, one more denies all that is not listed."""
    fields = read_fields(table, {"host": word, **dict.fromkeys(ACTIONS, entries())})
    if "host" not in fields:
        raise ValueError('a table needs a `host`, as in host = "api.github.com"')
    if fields.keys() != {"host", "deny"}:
        yield Entry(fields["host"])
    for action in ACTIONS:
        for rule in fields.get(action, ()):
            yield Entry(fields["host"], rule.reason, ((action, rule.match),))


def secret_entries(table: Mapping[str, object]) -> Iterable[Entry]:
    lists = {**dict.fromkeys(("hosts", "except", "headers"), list_of(word)), "command": list_of(string)}
    fields = read_fields(
        table, {"env": variable_name, "file": word, "optional": boolean, "lifetime": duration, **lists}
    )
    if "env" not in fields or "hosts" not in fields:
        raise ValueError('a table needs `env` and `hosts`, as in env = "TOKEN", hosts = ["api.example.com"]')
    if empty := [name for name in lists if fields.get(name) == ()]:
        raise ValueError(f"`{empty[0]}` cannot be an empty list")
    if "command" in fields and ("file" in fields or "optional" in fields):
        raise ValueError("`command` goes with neither `file` nor `optional`")
    if "lifetime" in fields and fields.keys().isdisjoint(("command", "file")):
        raise ValueError("`lifetime` needs a `command` or a `file`, from which the value is fetched again")
    return [Entry(fields.pop("env"), "", tuple(sorted(fields.items())))]


def sign_in_fields(table: object) -> tuple[tuple[str, Any], ...]:
    if not isinstance(table, dict):
        raise mismatch("a table", table)
    needed = ("url", "file", "access", "refresh")
    words = (*needed, "identity", "expires", "scope", "renewed", "keychain", "keychain_folder")
    locks = {"locks": list_of(word), "write_locks": list_of(word), "lock_kind": one_of("flock", "folder")}
    fields = read_fields(table, {**dict.fromkeys(words, word), **locks})
    if missing := [name for name in needed if name not in fields]:
        raise ValueError(f"a sign-in needs `{missing[0]}`")
    return tuple(sorted(fields.items()))


def provider_entries(table: Mapping[str, object]) -> Iterable[Entry]:
    lists = dict.fromkeys(("hosts", "env", "keys", "gateways", "public", "deny"), list_of(word))
    fields = read_fields(
        table, {"name": word, "sign_in": sign_in_fields, "vault": one_of("gemini-cli"), **lists}
    )
    if "name" not in fields:
        raise ValueError('a table needs a `name`, as in name = "Anthropic"')
    return [Entry(fields.pop("name"), "", tuple(sorted(fields.items())))]


def upstream_proxy(value: object) -> tuple[Entry, ...]:
    """Read `network.upstream`.

    The URL may hold a password, so it goes in the reason, which trust neither compares nor shows.
    """
    from egress.transport.upstream import parse_proxy

    url = string(value)
    return (Entry(url and str(parse_proxy(url)), url),)


def choice(*narrow_to_wide: str) -> PolicyKey:
    return PolicyKey(one_of(*narrow_to_wide), "setting", narrow_to_wide)


def json_table(value: object) -> str:
    with contextlib.suppress(json.JSONDecodeError):
        if isinstance(json.loads(text := string(value)), dict):
            return text
    raise mismatch("""a JSON object in quotes, such as '{"name": false}'""", value)


PLAIN = entries()
SEEDS = entries(
    format=one_of(*COPY_FORMATS),
    depth=read_count,
    projects=word,
    set=json_table,
    **dict.fromkeys(("names", "keep", "drop", "secrets"), list_of(word)),
)
COMMANDS = entries(
    path=word, sha256=word, written=boolean, team_id=string, signing_id=string, platform=boolean
)

KEYS: dict[str, PolicyKey] = {
    "version": PolicyKey(version, "setting"),
    "mode": choice(*MODES),
    "presets": PolicyKey(PLAIN, "grant"),
    "network.allow": PolicyKey(PLAIN, "grant"),
    "network.ask": PolicyKey(PLAIN, "question"),
    "network.deny": PolicyKey(PLAIN, "denial"),
    "network.unlisted": choice("deny", "ask"),
    "network.expose": PolicyKey(entries(ports), "grant"),
    "network.sockets": PolicyKey(PLAIN, "grant"),
    "network.private": PolicyKey(PLAIN, "grant"),
    "network.public_ranges": PolicyKey(PLAIN, "grant"),
    "network.hosts": PolicyKey(pairs(word), "question"),
    "network.upstream": PolicyKey(upstream_proxy, "question"),
    "network.after_secret_read": choice("deny", "ask", "allow"),
    "network.after_secret_read_allow": PolicyKey(PLAIN, "grant"),
    "filesystem.read": PolicyKey(PLAIN, "grant"),
    "filesystem.write": PolicyKey(PLAIN, "grant"),
    "filesystem.ask_read": PolicyKey(PLAIN, "question"),
    "filesystem.ask_write": PolicyKey(PLAIN, "question"),
    "filesystem.deny_read": PolicyKey(PLAIN, "denial"),
    "filesystem.deny_write": PolicyKey(protected_entries, "denial"),
    "home.tools": PolicyKey(PLAIN, "grant"),
    "home.copies": PolicyKey(
        entries(format=one_of(*COPY_FORMATS), secrets=list_of(word), first=string), "grant"
    ),
    "home.deny_write": PolicyKey(PLAIN, "denial"),
    "home.set": PolicyKey(pairs(variable_name), "grant"),
    "home.caches": PolicyKey(entries(variable_name, folder=word, moves_to=word), "grant"),
    "home.seeds": PolicyKey(SEEDS, "grant"),
    "home.sessions": PolicyKey(entries(format=one_of(*SESSION_FORMATS)), "grant"),
    "home.instructions": PolicyKey(
        entries(home_file, text=string, variable=variable_name, optional=boolean), "grant"
    ),
    "home.folders": PolicyKey(pairs(variable_name), "grant"),
    "registries.settings": PolicyKey(entries(tool=one_of(*REGISTRY_TOOLS)), "grant"),
    "registries.install_only": PolicyKey(PLAIN, "denial"),
    "commands.allow": PolicyKey(COMMANDS, "grant"),
    "commands.ask": PolicyKey(COMMANDS, "question"),
    "commands.deny": PolicyKey(COMMANDS, "denial"),
    "env.pass": PolicyKey(entries(variable_name), "grant"),
    "env.masked": PolicyKey(entries(variable_name), "grant"),
    "env.deny": PolicyKey(entries(variable_name), "denial"),
    "env.set": PolicyKey(pairs(variable_name), "grant"),
    "http": PolicyKey(tables("http", request_entries), "question"),
    "secrets": PolicyKey(tables("secrets", secret_entries), "question"),
    "accounts.allow": PolicyKey(PLAIN, "grant"),
    "git.push": PolicyKey(PLAIN, "grant"),
    "git.remotes": PolicyKey(PLAIN, "grant"),
    "accounts.providers": PolicyKey(tables("accounts.providers", provider_entries), "question"),
    "accounts.allow_any": PolicyKey(PLAIN, "grant"),
    "approval.policy": choice("never", "ask"),
    "approval.notify": PolicyKey(boolean, "setting", (False, True)),
    "approval.timeout": PolicyKey(duration, "setting"),
    "limits.time": PolicyKey(duration, "setting"),
    "limits.cpu": PolicyKey(duration, "setting"),
    "limits.memory": PolicyKey(read_size, "setting"),
    "limits.processes": PolicyKey(read_count, "setting"),
    "limits.file_size": PolicyKey(read_size, "setting"),
    "snapshot.enabled": PolicyKey(boolean, "setting", (True, False)),
    "snapshot.include": PolicyKey(PLAIN, "denial"),
    "audit.reads": PolicyKey(boolean, "setting", (True, False)),
    "audit.otlp": PolicyKey(entries(collector), "question"),
    "audit.routine": PolicyKey(entries(by=word), "grant"),
    "macos.allow": PolicyKey(
        entries(one_of("browser", "keychain", "local-ports", "nested-repositories", "trustd")), "grant"
    ),
    "macos.preferences": PolicyKey(PLAIN, "grant"),
    "wall.accept": PolicyKey(PLAIN, "grant", only="user"),
    "managed.hosts": PolicyKey(PLAIN, "grant", only="managed"),
    "managed.push": PolicyKey(PLAIN, "grant", only="managed"),
    "managed.forbid": PolicyKey(entries(one_of(*FORBIDDABLE)), "denial", only="managed"),
    "expect": PolicyKey(expectations, "setting"),
}

SECTIONS = {key.partition(".")[0] for key in KEYS if "." in key}
