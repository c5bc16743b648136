"""Which requests could reach somebody else's account: by a header, a cookie, the query or the body."""

import binascii
import contextlib
import re
from collections.abc import Iterable, Mapping

from egress.rules.accounts import Account, Header, depth, issuer
from egress.rules.forges import git_service

RULE = "foreign credential"
ADVICE = "Only your own account may be used here, unless accounts.allow_any lists the host"
# Those by which a server picks the account. Idempotency-Key and its like must pass.
SIGN_IN_HEADERS = (
    rb"(?i)(.*[-_])?(authorization|auth|api[-_]?key|(auth|access|private|session|job|deploy)[-_]token)"
)
# With the user's credential in one of these, a server looks no further.
SIGNING_HEADERS = (b"authorization", b"x-api-key", b"x-goog-api-key", b"api-key")
FORGES_SIGNING_HEADERS = (b"authorization", b"private-token", b"job-token", b"deploy-token")
TOKEN_PARAMETERS = (
    r"(?i)token|.*(auth|authorization|httpheaders)"
    r"|.*(access|auth|bearer|refresh|session|id|private|job|feed).?token"
)
# Google takes one as `key`. A forge has that word for much else.
KEY_PARAMETERS = r".*key"
# In a body, whole names alone, without case or punctuation: `prompt_cache_key` and `max_tokens` must pass.
BODY_FIELDS = (
    r"(access|auth|oauth|bearer|refresh|id|subject|session|private|job|deploy|api)?token"
    r"|(x|xgoog)?apikey|authorization|clientsecret|(client)?assertion|password|httpheaders"
)
# Cloudflare's, which tell one client from another and name no account.
HARMLESS_COOKIES = rb"(__cf|_cf|cf_)\w*"
# A JSON Web Token keeps all but its signature.
ANY_STAND_IN = r"[\w.=-]*pinfold_stand_in_[\w-]+"


def opens_stream(name: bytes, value: bytes) -> bool:
    """Whether a header says that data follows, in a body or a WebSocket."""
    is_sized = name.lower() == b"content-length" and value.strip() != b"0"
    return is_sized or name.lower() == b"transfer-encoding" or value.strip().lower() == b"websocket"


def credential_in(value: bytes, at_forge: bool) -> str:
    """Without its scheme. A forge takes a token for the password, or else for the user's name."""
    if at_forge and (basic := re.fullmatch(rb"(?i)basic +(\S+)", value.strip())):
        with contextlib.suppress(binascii.Error):
            user, _, password = binascii.a2b_base64(basic[1], strict_mode=True).partition(b":")
            return (user if password in (b"", b"x-oauth-basic") else password).decode("latin-1")
    return re.sub(rb"(?i)\A(bearer|token) +", b"", value.strip()).decode("latin-1")


def is_own(accounts: Iterable[Account], credential: str) -> bool:
    """Where a whole header is replaced, the stand-in may be the end of something that looks like a token."""
    return bool(credential) and any(
        credential in (it.stand_in, *it.known)
        or (it.sets and it.stand_in and re.fullmatch(rf"[\w.=-]*{re.escape(it.stand_in)}", credential))
        for it in accounts
    )


def bare_name(name: str) -> str:
    """As PHP and Rack read one that is nested or padded."""
    return re.split(r"[\[\0]", name.lstrip("["))[0].strip("+ ]")


def foreign_credential(
    accounts: Mapping[int, Account], method: str, target: str, headers: Iterable[Header]
) -> str:
    """Why a request to the host of these accounts could reach somebody else's account, or nothing.

    Git's own requests may show any login, such as one in a dependency's URL: a push is judged by its refs.
    """
    if not (guards := [it for it in accounts.values() if it.exclusive]):
        return ""
    at_forge = any(it.forge for it in guards)
    # The proxy overwrites these, whatever the client has put there.
    settled = {
        it.sets.lower().encode() for it in accounts.values() if it.replaces and depth(it, target) is not None
    }
    settled |= {b"authorization"} if at_forge and git_service(method, target) else set()
    is_signed, sends = bool(settled), method not in ("GET", "HEAD", "OPTIONS")
    for name, value in ((name.lower(), value) for name, value in headers):
        sends |= opens_stream(name, value)
        if name == b"cookie":
            cookies = (it.partition(b"=")[0].strip() for it in re.split(rb"[;,]", value) if it.strip())
            if not all(re.fullmatch(HARMLESS_COOKIES, cookie) for cookie in cookies):
                return "it has a cookie that is not yours"
        elif re.fullmatch(SIGN_IN_HEADERS, name) and name not in settled:
            if is_own(accounts.values(), credential := credential_in(value, at_forge)):
                is_signed |= name in (FORGES_SIGNING_HEADERS if at_forge else SIGNING_HEADERS)
            elif credential.lower() not in ("", "bearer") and not (at_forge and is_stand_in(credential)):
                return f"its {name.decode('latin-1')} header is not yours"
        elif name == b"sec-websocket-protocol" and re.search(rb"(?i)key|token|auth|bearer", value):
            return "it has a credential in a WebSocket subprotocol"
    for pair in re.split("[&;]", target.partition("?")[2]):
        parameter = bare_name(
            re.sub("%([0-9A-Fa-f]{2})", lambda it: chr(int(it[1], 16)), pair.partition("=")[0])
        )
        if re.fullmatch(TOKEN_PARAMETERS if at_forge else f"{TOKEN_PARAMETERS}|{KEY_PARAMETERS}", parameter):
            return "it has a credential in the query"
    # Without one in a header, a server may take a credential from anywhere in the body, or from a signed URL.
    is_exempt = is_signed or not sends or issuer(accounts, method, target) is not None
    return (
        "" if is_exempt or not any(it.required for it in guards) else "it sends data without your credential"
    )


def foreign_field(accounts: Mapping[int, Account], fields: Iterable[tuple[str, str, bool]]) -> str:
    """The same for a body. Each of its `fields` is a name, a value, and whether it is a form's."""
    at_forge = any(it.forge for it in accounts.values())
    for name, value, in_form in fields:
        plain = re.sub(r"[\W_]", "", bare_name(name).casefold())
        is_named = re.fullmatch(BODY_FIELDS, plain) or (plain == "key" and in_form and not at_forge)
        if is_named and value and not is_own(accounts.values(), value) and not is_stand_in(value):
            return f"its body has a {plain} field that is not yours"
    return ""


def is_stand_in(value: str) -> bool:
    return bool(re.fullmatch(ANY_STAND_IN, value))
