"""The reader for git's configuration."""

import re

from fsguard.rules.vetting import gitconfig
from pinfold.home.masking.masker import Masker, address
from pinfold.home.masking.results import ReadError

ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\t": "\\t", "\b": "\\b"})
# Their names are the user's own choice, as in `alias.token`, and say nothing about the value.
NAMED_BY_THE_USER = ("alias", "pretty")


def mask_git_config(text: str, masker: Masker) -> str:
    """A git config with stand-ins. Includes stay in it, and are reported whatever their condition."""
    try:
        settings = gitconfig.parse(text.encode("utf-8", "surrogateescape"))
    except ValueError:
        raise ReadError from None
    lines, current, header = [], None, ("", "")
    for setting in settings:
        group, _, name = setting.key.decode("utf-8", "surrogateescape").rpartition(".")
        if group != current:
            section, dot, subsection = group.partition(".")
            # `[url "https://TOKEN@host/"]` holds its credential in the heading.
            current, header = group, (section, masker.name((section,), subsection))
            quoted = header[1].replace("\\", "\\\\").replace('"', '\\"')
            lines.append(f'[{section} "{quoted}"]' if dot else f"[{section}]")
        if setting.value is None:
            lines.append(f"\t{name}")
            continue
        section, subsection = header
        key, value = (*filter(None, header), name), setting.value.decode("utf-8", "surrogateescape")
        if section in ("include", "includeif") and name == "path":
            masker.includes.append(value)
        place = address(subsection) if "://" in subsection else ""
        if (section in NAMED_BY_THE_USER or (section, name) == ("branch", "merge")) and not masker.is_listed(
            key
        ):
            masked = masker.text(key, value)
        else:
            masked = masker.value(key, value, place)
        plain = re.fullmatch(r"[\w@:/.+*~=-]+", masked)
        lines.append(f"\t{name} = {masked}" if plain else f'\t{name} = "{masked.translate(ESCAPES)}"')
    return "".join(f"{line}\n" for line in lines)
