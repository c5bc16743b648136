"""Tells an agent that it is in pinfold, in its private folder, where it takes instructions from."""

import os
import re
from collections.abc import Collection, Iterable

from pinfold.hostile import HostileFolder
from pinfold.policy.settings import Instructions
from pinfold.policy.site import within

TEXT = """\
# You are running inside the pinfold sandbox

The user's policy limits the hosts, files and programs that you can reach. A block can look like an outage:
"Permission denied", a refused or reset connection, a name that does not resolve, or a 403 from the proxy.

- After such an error, run `pinfold log`. It lists what was blocked in this run, and why.
- If the task needs it, ask: `pinfold request HOST --reason 'why you need it'`. In place of `HOST` or
  `localhost:PORT` it takes `--read PATH`, `--write PATH` and more: see `pinfold request --help`. It waits for
  the user's answer. After a yes, try again.
- Do not work around a block, as by a mirror or another tool. After a no, do without, and say what is missing.
- A change to a git hook, or to an editor's or an agent's settings, may be held for the user's review though
  the write reported no error. Read such a file back before you say that it is changed.
- Most of the user's environment variables are unset here. `pinfold log` names them, and
  `pinfold request --env NAME` asks for one. Do not make up a value.
- A connection may pause while the user is asked about it.
- A credential here may be a stand-in. Use it as it is.

If `pinfold` is not on PATH, run `"$PINFOLD_PROGRAM"` instead.
"""
_BLOCK = rb"(?s)\n<!-- pinfold -->\n.*?<!-- /pinfold -->\n"
_LARGEST = 1 << 20


def without_ours(content: bytes) -> bytes:
    return re.sub(_BLOCK, b"", content, count=1)


def tell(
    entries: Iterable[Instructions], folder: HostileFolder, home: str, points: Collection[str]
) -> dict[str, str]:
    """Writes pinfold's instructions into each entry's file, and gives the variables that name the files.

    The tree has the private `folder` at `home`. The `points` in it show the user's own files, and are left
    alone. What else a file holds stays.
    """
    variables = {}
    for entry in entries:
        own, exists = folder.read(entry.inner, _LARGEST), bool(folder.status(entry.inner))
        is_shown = any(within(f"/{entry.inner}", f"/{point}") for point in points)
        if is_shown or (own is None and (exists or entry.optional)):
            continue
        if entry.text:
            content = os.fsencode(entry.text.replace("{home}", home))
        else:
            block = f"\n<!-- pinfold -->\n{TEXT}<!-- /pinfold -->\n".encode()
            content = own if own and block in own else without_ours(own or b"") + block
        if content != own:
            folder.write(entry.inner, content)
        if entry.variable:
            variables[entry.variable] = f"{home}/{entry.inner}"
    return variables
