"""Signing a commit or a tag, by the user's own program and key, outside."""

import os
import tempfile

from pinfold import places
from pinfold.accounts import signing
from pinfold.log.record import Record
from pinfold.requests.call import Call
from pinfold.requests.messages import GitSign

# A person may have to touch a token, or type a passphrase.
SIGNING_SECONDS = 120


def serve(call: Call, request: GitSign) -> int | None:
    """Signs a commit or tag with the user's own key. Gives the status, or None for any other key."""
    outside, home = call.context.outside(), call.context.settings.home
    homes = (outside.expand("~/")[:-1], home.real, home.folder)
    if not (key := signing.own_key(outside, request.format, request.key, homes)):
        reason = f"{request.key} is not the {request.format} key that your git signs with"
        call.settle(Record("sign", "with another key", "deny", "signing", "built-in", reason, final=True))
        call.complain(f"{reason}, so it is looked for inside.")
        return None
    payload = call.read_all(signing.LARGEST_OBJECT)
    kind, subject = signing.describe(payload)
    program = signing.program(outside, request.format)
    call.settle(
        Record("sign", kind, "allow", "signing", "built-in", operation=request.format, arguments=(subject,))
    )
    if request.format == "ssh":
        status, signature, errors = sign_by_ssh(call, program, key, payload)
    else:
        status, signature, errors = call.run(
            [program, "--status-fd=2", "-bsau", key], payload, SIGNING_SECONDS
        )
    call.write(signature)
    call.write_error(errors)
    if status:
        call.complain(
            "signing failed outside. It has no terminal there, so a key must be unlocked in its agent."
        )
    return status


def sign_by_ssh(call: Call, program: str, key: str, payload: bytes) -> tuple[int, bytes, bytes]:
    """By files, as git does: not every program reads its input. No sandbox reaches the state folder."""
    with tempfile.TemporaryDirectory(dir=places.state_folder(call.context.outside().environ)) as folder:
        with open(message := f"{folder}/message", "wb") as file:
            file.write(payload)
        if key.startswith("key::"):
            with open(f"{folder}/key", "wb") as file:
                file.write(os.fsencode(key.removeprefix("key::")))
            key = f"{folder}/key"
        call.context.outside().refuse_open(os.path.join("/", key))
        words = [program, "-Y", "sign", "-n", "git", "-f", key, message]
        status, _, errors = call.run(words, b"", SIGNING_SECONDS)
        if status:
            return status, b"", errors
        with open(f"{message}.sig", "rb") as signature:
            return 0, signature.read(), b""
