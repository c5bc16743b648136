"""Opening a URL in the user's browser, and pasting an image."""

import contextlib
import os
import shlex
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence

from egress.rules.names import normalise
from pinfold import agents
from pinfold.desktop import clipboard, urls
from pinfold.log.record import Record
from pinfold.requests.call import CHUNK, Call, Context, RefusedError
from pinfold.requests.messages import OpenUrl, Paste

# An opener that starts the browser itself lasts as long as that does.
OPENER_SECONDS = 1
CLIPBOARD_SECONDS = 10
_TOO_LARGE = f"an image may have at most {clipboard.LARGEST_IMAGE >> 20} MiB"


def open_url(call: Call, request: OpenUrl) -> int:
    """Opens a checked URL in the user's browser once that is allowed, and publishes the local ports in it."""
    url, outside = urls.parse(request.url), call.context.outside()
    opener = outside.program("open" if sys.platform == "darwin" else "xdg-open")
    ports = tuple(map(str, url.local_ports))
    record = Record(
        "url", url.text, "ask", "opening a URL", "built-in", arguments=ports, final=True, cause="unlisted"
    )
    verdict = call.context.hosts.decide(normalise(url.host), url.port)
    if verdict.action == "deny" and verdict.cause in ("rule", "veto"):
        record = record._replace(
            decision="deny", rule=verdict.rule, source=verdict.source, cause=verdict.cause
        )
    if (record := call.settle(record)).decision != "allow":
        why = f"answer: {record.answer.choice}" if record.answer else f"the rule {record.rule}"
        raise RefusedError(f"the browser was not opened ({why}). The URL is {url.text}")
    for port in url.local_ports:
        call.context.publish(port)
    # The browser outlives the run, so it gets no pipe of ours.
    null = subprocess.DEVNULL
    process = subprocess.Popen(
        [opener, url.text],
        stdin=null,
        stdout=null,
        stderr=null,
        cwd="/",
        env=outside.environ,
        start_new_session=True,
    )
    with contextlib.suppress(subprocess.TimeoutExpired):
        if process.wait(OPENER_SECONDS):
            call.complain(f"{opener} failed outside, with status {process.returncode}. The URL is {url.text}")
            return 1
    return 0


def paste(call: Call, request: Paste) -> int:
    """Gives the tree the clipboard's image, or its types. One press of the key is good for one image."""
    context, kind = call.context, request.kind
    record = Record("paste", kind or "the list of types", "allow", "pasting", "built-in", cause="built-in")
    if context.pasted_within(clipboard.PASTE_SECONDS):
        name, *words = clipboard.command(context.outside().environ, kind)
        process = call.start([context.outside().program(name), *words])
        assert process.stdout
        (timer := threading.Timer(CLIPBOARD_SECONDS, process.kill)).start()
        output = bytearray()
        while len(output) <= clipboard.LARGEST_IMAGE and (more := process.stdout.read(CHUNK)):
            output += more
        timer.cancel()
        if len(output) > clipboard.LARGEST_IMAGE:
            raise ValueError(_TOO_LARGE)
        if process.wait(CLIPBOARD_SECONDS) or not (found := clipboard.only_images(bytes(output), kind)):
            call.settle(record._replace(reason="the clipboard holds no such image"))
            return 1
        if not kind or context.pasted_within(clipboard.PASTE_SECONDS + CLIPBOARD_SECONDS, use_up=True):
            call.settle(record)
            call.write(found)
            return 0
    reason = "the clipboard is read only for an image, just after you press Ctrl-V in the run's terminal"
    call.settle(record._replace(decision="deny", reason=reason, final=True))
    raise RefusedError(f"{reason}.")


def takes_paths(command: Sequence[str]) -> bool:
    """Codex reads the clipboard from the display itself. But it attaches an image whose path is pasted."""
    agent = agents.recognise(command)
    return sys.platform == "linux" and agent is not None and agent.program == "codex"


def paste_path(context: Context, publish: Callable[[str], tuple[int, str]]) -> bytes:
    """Shows the tree the clipboard's image as a file, and gives a terminal's paste of its path."""
    kind, outside = "image/png", context.outside()
    record = Record("paste", kind, "allow", "pasting", "built-in", cause="built-in")
    try:
        if forbidden := context.settings.forbidden.get("paste"):
            raise ValueError(forbidden)
        name, *words = clipboard.command(outside.environ, kind)
        output = outside.run([outside.program(name), *words], seconds=clipboard.PASTE_SECONDS).stdout
        if len(image := clipboard.only_images(output, kind)) > clipboard.LARGEST_IMAGE:
            raise ValueError(_TOO_LARGE)
        if not image:
            return b""
        descriptor, path = publish(f"pasted-{os.urandom(4).hex()}.png")
        with open(descriptor, "wb") as file:
            file.write(image)
    except (OSError, ValueError) as error:
        context.record(record._replace(decision="deny", reason=str(error), final=True))
        return b""
    context.record(record)
    return b"\x1b[200~%s\x1b[201~" % os.fsencode(shlex.quote(path))
