"""Replaces the credentials in one value. Readers know a format's syntax, and leave this decision here."""

import binascii
import hashlib
import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

from egress.inspect.secrets import PUBLIC_PREFIXES
from pinfold.home.masking import signs
from pinfold.home.masking.results import Credential, Flaw, Key, ReadError
from pinfold.log.redaction import USER_OPTIONS

# A shorter secret is often a word, such as `postgres`. Masking its other uses would tell what it is.
SHORTEST_REPEATED = 16
# Past these a file is left out, since the search for each would take too long.
MOST_SOUGHT, MOST_REPEATED = 2000, 200
STAND_IN = "pinfold_stand_in_"
# What forges take for a password when the user name is the token.
FILLERS = ("", "x-oauth-basic")

# Whatever can start a credential inside a longer text. Compiling CLUE is slow, so it waits for a HINT.
HINT = r"[:=]|--|earer|[\w-]{19}|ya29|eyJ"
CLUE = (
    rf"(?P<token>{signs.PRIVATE_KEY}|{signs.TOKEN})"
    r"|(?P<url>(?<![\w+.-])[A-Za-z][\w+.-]{0,30}://)"
    r"""|(?P<login>(?<![^\s"'=])(?!mailto:)[\w.%-]{1,64}:[^\s/]{1,200}"""
    r"(?=@[\w.-]{1,253}(?::\d+\b|\(|\.[a-z]{2,20}\b)))"
    r"|(?P<scheme>\b[Bb]earer +(?=[\w.~+/=-]{8})|\bBasic +(?=[A-Za-z0-9+/]{8,}=))"
    r"|(?P<user>(?<!\S)(?:-u|--user|--proxy-user)[ =]+(?=[^\s:]{1,100}:(?!//)))"
    r"|(?<!\S)(?P<option>--[\w-]{1,64}) +(?!-)"
    r"""|(?<![\w.-])(?P<name>[\w.-]{1,64})(?:(?P<header>: +|(?<=ation):)|(?P<member>\\?["'] *: *)|=)"""
)
# A password may hold a stray `@` or `/`, but `host:80/@scope` is no login.
URL_REST = (
    r"(?:(?P<login>[^\s/?#:\"']*(?::[^\s/\"]*)?|[^\s/:@\[]*:(?!\d+[/,;|]|//|\$\{)[^\s@]{0,200})@)?"
    r"(?P<host>[^\s/?#,;|\"']*)(?P<path>[^\s?#,;|\"']*)"
)
COMMIT = r"[0-9a-f]{40}(?:\.zip|\.tar\.gz)?"
QUOTED = r"""\\"(.*?)\\"|"((?:\\.|[^"\\])*+)"|'([^']*)'"""
WORD = rf"""{QUOTED}|((?:\$\{{[^{{}}]*\}}|[^\s&;"'])+)"""
HEADER_VALUE = rf"""{QUOTED}|([^\n"']*[^\s"'\\])"""
# In a connection string, `A=b c;D=e`, a value may hold spaces.
FIELD = rf"""{QUOTED}|([^;\n"']+)"""
MEMBER_VALUE = rf"{QUOTED}|(\d+)"
LONGEST_GUESSED = 512


def from_base64(text: str) -> str:
    """The text that `text` encodes, or nothing."""
    try:
        decoded = binascii.a2b_base64(text + "=" * (-len(text) % 4), strict_mode=True).decode()
    except ValueError:
        return ""
    return decoded if decoded.isprintable() else ""


def to_base64(text: str) -> str:
    return binascii.b2a_base64(text.encode(), newline=False).decode()


def unquote(text: str) -> str:
    if "%" not in text:
        return text
    import urllib.parse  # Few launches need it.

    return urllib.parse.unquote(text)


def address(url: str) -> str:
    """A URL without its login and query."""
    return re.sub(r"(?<=//)[^/]*@", "", url, count=1).partition("?")[0]


def value_pattern(clue: re.Match[str]) -> str:
    """What the value after a CLUE looks like."""
    if clue["header"]:
        return HEADER_VALUE
    if clue["member"]:
        return MEMBER_VALUE
    return FIELD if clue.string.endswith(";", 0, clue.start()) else WORD


class Masker:
    """Masks the values of one file, and collects what it took out."""

    def __init__(self, salt: str, secret_keys: Sequence[str], repeated: Sequence[str] = ()) -> None:
        self.credentials: list[Credential] = []
        self.includes: list[str] = []
        self._salt = salt
        self._secret_keys = [pattern.lower() for pattern in secret_keys]
        self._repeated = repeated
        self._counts: dict[Key, int] = {}
        self._shown: set[str] = set()
        self._referred: set[str] = set()

    def second_pass(self, copy: str) -> "Masker | None":
        """A masker to read the file again with, if its first `copy` shows a credential under another name.

        That is a long value which stands twice, or `A` in `A=...` and `PASSWORD=${A}`.
        """
        values = dict.fromkeys(
            each.value for each in self.credentials if len(each.value) >= SHORTEST_REPEATED
        )
        names = sorted(self._referred & self._shown)
        repeated = [value for value in list(values)[:MOST_SOUGHT] if value in copy]
        if len(values) > MOST_SOUGHT or max(len(names), len(repeated)) > MOST_REPEATED:
            raise ReadError(flaw=Flaw.TOO_COMPLEX)
        return Masker(self._salt, [*self._secret_keys, *names], repeated) if repeated or names else None

    def decode(self, since: int, decoder: Callable[[str], str]) -> None:
        """For a reader that masks text with its escapes: undoes them in `credentials[since:]`."""
        self.credentials[since:] = [c._replace(value=decoder(c.value)) for c in self.credentials[since:]]

    def is_listed(self, key: Key) -> bool:
        return any(fnmatchcase(".".join(key).lower(), pattern) for pattern in self._secret_keys)

    def value(self, key: Key, value: str, place: str = "", name: str = "") -> str:
        """Masks a setting's value. It is judged by `name`, or else by the last part of `key`."""
        name = name or key[-1]
        scope, _, last = name.rpartition(":")
        if "//" in scope:  # npm's `//host/path/:name`
            place, name = scope[scope.index("//") :], last
        if signs.is_credential(name, value) or self.is_listed(key):
            return self.secret(key, value, place, name)
        masked = self.text(key, value, place)
        if masked == value and len(key) == 1:
            self._shown.add(key[0])
        return masked

    def argument(self, key: Key, previous: str, word: str, place: str = "") -> str:
        """Masks one word of a command line, which may be the value of the option before it."""
        if previous in USER_OPTIONS and ":" in word and "://" not in word:
            return self.login(key, word, place)
        is_value = previous.startswith("-") and "=" not in previous and not word.startswith("-")
        by_option = is_value and signs.sign_of(key[-1]) not in signs.TELLING
        return self.value(key, word, place, previous if by_option else "")

    def secret(self, key: Key, value: str, place: str = "", name: str = "") -> str:
        """Masks a value that is known to be a credential, and keeps the shape that its tool expects."""
        words = signs.words_of(name)
        if scheme := re.match(r"(?i)(basic|bearer|token) +(?=\S+$)", value):
            inner = "auth" if scheme[1].lower() == "basic" else ""
            return scheme[0] + self.secret(key, value[scheme.end() :], place, inner)
        if name.lower().endswith("__auth") and re.match(r'\{\s*"', value):  # pnpm's table of registries
            return self.text(key, value)
        if words.endswith(("auth", "auth_ident")) and "$" not in value:
            if ":" in (decoded := from_base64(value)):
                return to_base64(self.login(key, decoded, place))
            if ":" in value and words.endswith("ident"):
                return self.login(key, value, place)
        if re.search(r"(?i)(?:^|npm_config_)_password$", name) and (decoded := from_base64(value)):
            return to_base64(self._stand_in(key, decoded, place))
        if words.endswith("api_key") and (provider := re.match(r"[a-z]{2,20}=(?=[^=])", value)):  # Aider's
            return provider[0] + self._literal(key, value[provider.end() :], place)
        return self._literal(key, value, place)

    def user(self, key: Key, user: str, password: str, place: str) -> str:
        """Masks a user name if it is really a token."""
        alone = password in FILLERS and len(user) >= signs.SHORTEST_RANDOM and not re.search(r"[.@]", user)
        return self._literal(key, user, place) if alone or signs.is_token(user) else user

    def login(self, key: Key, login: str, place: str) -> str:
        """Masks `user:password`, or a user alone."""
        user, colon, password = re.split(r"(:(?!-)|:(?![^{]{0,200}\})|\Z)", login, maxsplit=1)
        user = self.user(key, user, password, place)
        return user + colon + (password if password in FILLERS else self._literal(key, password, place))

    def text(self, key: Key, text: str, place: str = "") -> str:
        """Masks the credentials inside a text: in URLs, headers, options and `name=value` pairs."""
        for value in self._repeated:
            if value in text:
                return self._stand_in(key, value, place).join(
                    self.text(key, part, place) for part in text.split(value)
                )
        if not re.search(HINT, text):
            return text
        pieces, position, url = [], 0, ""
        while clue := re.compile(CLUE).search(text, position):
            pieces.append(text[position : clue.start()])
            position = clue.end()
            if clue["token"]:
                pieces.append(self._stand_in(key, clue[0], place))
            elif clue["login"]:
                pieces.append(self.login(key, clue[0], ""))
            elif clue["url"]:
                masked, position, url = self._url(key, clue)
                pieces.append(masked)
            else:
                in_query = bool(url) and text[clue.start() - 1] in "?&"
                masked, position = self._pair(key, clue, url if in_query else place, in_query)
                pieces.append(masked)
        return "".join(pieces) + text[position:]

    def name(self, key: Key, name: str) -> str:
        """Masks the name of a setting under `key`, since it can be a URL with a login."""
        if name.startswith("//"):
            return self.text(key, f"https:{name}").removeprefix("https:")
        return self.text(key, name)

    def strays(self, copy: str) -> str:
        """Masks each well-known token that is left where no value belongs, as in a name or a URL's host."""

        def mask(found: re.Match[str]) -> str:
            is_real = STAND_IN not in found[0] and signs.looks_random(found[0])
            return self._stand_in(("token",), found[0], "") if is_real else found[0]

        has_any = any(STAND_IN not in word for word in re.findall(r"[\w-]{20,}", copy))
        return re.sub(signs.TOKEN, mask, copy) if has_any else copy

    def _url(self, key: Key, clue: re.Match[str]) -> tuple[str, int, str]:
        """The URL that starts at `clue` in masked form, where it ends before its query, and its address."""
        rest = re.compile(URL_REST).match(clue.string, clue.end())
        assert rest is not None  # Every part of it may be empty.
        origin = clue[0] + rest["host"]
        # Webhooks and some registries take their token as a part of the path.
        path = "/".join(
            self._stand_in(key, part, origin, in_url=True)
            if signs.is_token(part) and not re.fullmatch(COMMIT, part)
            else part
            for part in rest["path"].split("/")
        )
        login = ""
        if rest["login"] is not None:
            since = len(self.credentials)
            login = self.login(key, rest["login"], origin + path) + "@"
            self.decode(since, unquote)
        return clue[0] + login + rest["host"] + path, rest.end(), origin + path

    def _pair(self, key: Key, clue: re.Match[str], place: str, in_query: bool) -> tuple[str, int]:
        """`clue` and the masked value after it, or `clue` alone if that is no credential, and the end."""
        text, name = clue.string, clue["name"] or clue["option"] or ""
        named = not name or signs.sign_of(name) in signs.TELLING
        # Reading to the end of a value that is then kept would take quadratic time on `a=a=a=...`.
        limit = clue.end() + LONGEST_GUESSED
        if named or signs.looks_random(text[clue.end() : limit].strip("\\\"'")):
            limit = len(text)
        found = re.compile(value_pattern(clue)).match(text, clue.end(), limit)
        if not found or not found.lastindex:
            return clue[0], clue.end()
        value, (start, end) = found[found.lastindex], found.span(found.lastindex)
        if value.startswith(("$(", "`")) or not value.strip("*:) "):
            return clue[0], clue.end()  # A wildcard, or a command, whose words are looked at next.
        since = len(self.credentials)
        if clue["user"]:
            masked = self.login(key, value, place)
        elif clue["scheme"]:
            masked = self.secret(key, value, place, "auth" if clue[0].startswith("Basic") else "")
        elif signs.is_credential(name, value):
            masked = self.secret(key, value, place, name)
        else:
            return clue[0], clue.end()
        if in_query:
            self.decode(since, unquote)
            self.credentials[since:] = [each._replace(in_url=True) for each in self.credentials[since:]]
        return text[clue.start() : start] + masked + text[end : found.end()], found.end()

    def _literal(self, key: Key, value: str, place: str) -> str:
        """A stand-in for `value`, unless it only refers to variables."""
        if "$" not in value and "{" not in value:
            return value and self._stand_in(key, value, place)
        if default := re.fullmatch(r"(\$\{(\w+):?[-=])(.*)\}", value):
            self._referred.add(default[2])
            return f"{default[1]}{self._literal(key, default[3], place)}}}"
        if re.sub(signs.REFERENCE, "", value).strip(": "):
            return self._stand_in(key, value, place)
        self._referred.update(found[1] or found[2] or "" for found in re.finditer(signs.REFERENCE, value))
        return value

    def _stand_in(self, key: Key, value: str, place: str, in_url: bool = False) -> str:
        """Of the value, only a public prefix goes into it: a hash could be used to test guesses."""
        count = self._counts[key] = self._counts.get(key, 0) + 1
        digest = hashlib.sha256(ascii((self._salt, key, count)).encode()).hexdigest()
        prefix = next((prefix for prefix in PUBLIC_PREFIXES if value.startswith(prefix)), "")
        stand_in = f"{prefix}{STAND_IN}{digest[:32]}"
        self.credentials.append(Credential(key, value, stand_in, place, in_url))
        return stand_in
