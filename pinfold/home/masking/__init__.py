"""Masked copies of settings: every setting stays, and each credential becomes a stand-in.

Nothing here touches a file. A copy is written anew from what its reader understood, as UTF-8 with LF line
ends. Comments are dropped, because an old password in one cannot be told from prose.
"""

import importlib
from collections.abc import Callable, Sequence

from pinfold.home.masking.masker import Masker
from pinfold.home.masking.results import (
    Credential,
    Flaw,
    MaskedFile,
    MaskedVariable,
    ReadError,
    Unreadable,
)

__all__ = [
    "FORMATS",
    "LARGEST_FILE",
    "LARGEST_JSON",
    "Credential",
    "Flaw",
    "MaskedFile",
    "MaskedVariable",
    "Unreadable",
    "mask_file",
    "mask_variable",
]

LARGEST_FILE = 256 * 1024
LARGEST_JSON = 4 * 1024 * 1024  # Agents keep their state in it too.

# The module and function that read each format. A launch imports only those whose files exist.
FORMATS = {
    "dotenv": ("lines", "mask_dotenv"),
    "git-config": ("gitconfig", "mask_git_config"),
    "go-env": ("lines", "mask_go_env"),
    "ini": ("ini", "mask_ini"),  # pip.conf, .pypirc
    "json": ("documents", "mask_json"),  # with or without comments and trailing commas
    "maven": ("maven", "mask_maven"),
    "netrc": ("lines", "mask_netrc"),
    "npmrc": ("lines", "mask_npmrc"),  # npm, pnpm
    "properties": ("lines", "mask_properties"),  # Gradle
    "shell": ("shell", "mask_shell"),  # .envrc
    "toml": ("toml", "mask_toml"),  # Bun, Cargo, Codex, Poetry, uv
    "yaml": ("yaml", "mask_yaml"),  # Aider, pnpm, Yarn 2 and later
    "yarnrc": ("lines", "mask_yarnrc"),  # Yarn 1
}


def mask_file(
    format_name: str, content: bytes, *, salt: str, secret_keys: Sequence[str] = ()
) -> MaskedFile | Unreadable:
    """The masked copy of a file in one of FORMATS, or the reason why it has to be left out.

    A stand-in depends on `salt` and its key, so give each file a salt of its own that lasts between runs.
    `secret_keys` are globs for further keys, with dots between their parts. `*` masks every value.
    """
    if len(content) > (LARGEST_JSON if format_name == "json" else LARGEST_FILE):
        return Unreadable(Flaw.TOO_LARGE)
    if b"\0" in content:
        return Unreadable(Flaw.NOT_TEXT)
    module, function = FORMATS[format_name]
    read: Callable[[str, Masker], str] = getattr(importlib.import_module(f"{__name__}.{module}"), function)
    text = content.decode("utf-8-sig", "surrogateescape").replace("\r\n", "\n").replace("\r", "\n")
    masker = Masker(salt, secret_keys)
    try:
        copy = read(text, masker)
        if second := masker.second_pass(copy):
            masker, copy = second, read(text, second)
        encoded = masker.strays(copy).encode("utf-8", "surrogateescape")
    except ReadError as error:
        return error.unreadable
    except RecursionError:
        return Unreadable(Flaw.TOO_COMPLEX)
    except UnicodeEncodeError:
        return Unreadable(Flaw.NOT_TEXT)
    except (ValueError, OverflowError):  # An escape for no character, or a number too long to spell.
        return Unreadable(Flaw.SYNTAX)
    return MaskedFile(encoded, tuple(masker.credentials), tuple(masker.includes))


def mask_variable(name: str, value: str, *, salt: str, secret_keys: Sequence[str] = ()) -> MaskedVariable:
    """The same for one environment variable, such as PIP_INDEX_URL."""
    masker = Masker(salt, secret_keys)
    try:
        return MaskedVariable(masker.strays(masker.value((name,), value)), tuple(masker.credentials))
    except RecursionError:
        return MaskedVariable("", ())
