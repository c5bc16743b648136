"""Takes one request to a forge through the steps that the supervisor names, which decides on it."""

import asyncio
import contextlib
import json
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any

from mitmproxy import http

from egress.inspect.messages import Vouch
from egress.inspect.mitm import bodies
from egress.inspect.mitm.inquiries import exchange
from egress.inspect.secrets import carries
from egress.protocols import git
from egress.refusals import Failure
from egress.rules.accounts import Body, ForgeRequest, Shown
from egress.rules.forges import git_service

BODY_SECONDS = 60
# With this, anyone can clone a private repository for a while. The whole field is shorter than BUFFERED.
CLONE_TOKEN, BUFFERED = re.compile(rb'("temp_clone_token": ?")([^"]*)'), 256
Mask = Callable[[bytes], list[bytes]]


def without_clone_token(mask: Mask) -> Mask:
    """Goes on from `BodyMask.feed`, and like it keeps the body's length."""
    buffered = b""

    def feed(piece: bytes) -> list[bytes]:
        nonlocal buffered
        data = CLONE_TOKEN.sub(lambda it: it[1] + b"*" * len(it[2]), buffered + b"".join(mask(piece)))
        buffered = data[-BUFFERED:] if piece else b""
        return [data[: len(data) - len(buffered)]] if len(data) > len(buffered) else []

    return feed


def shown(request: http.Request, is_claimed: bool) -> Shown:
    """`is_claimed` says that another account's value, or an LFS server's, is to go into the request."""
    header = request.headers.get("authorization", "")
    is_ours = carries(request.headers.fields, b"pinfold_stand_in", "authorization")
    return "other" if is_claimed or (header and not is_ours) else "stand-in" if header else "nothing"


class Passage:
    """One request to a forge, on its way through the steps that the supervisor names.

    After `run`, `number` is the account that signs the request, if any, and `content` any new body. `peek`
    gives the body's pieces and leaves them waiting. `roots` is None for plain HTTP. `is_public` holds what is
    known of each account's repository.
    """

    def __init__(
        self,
        request: http.Request,
        shows: Shown,
        roots: str | None,
        call: Callable[..., Awaitable[Any]],
        value_of: Callable[[int], Awaitable[str]],
        peek: Callable[[], AsyncIterator[bytes]],
        is_public: dict[int, bool],
    ) -> None:
        self.request, self.shows, self.roots, self.is_public = request, shows, roots, is_public
        self.call, self.value_of, self.peek = call, value_of, peek
        self.number: int | None = None
        self.content: bytes | None = None
        self.push: git.Push | None = None

    async def tell(self, body: Body = "", items: Sequence[str] = ()) -> list[str]:
        """Raises Failure if the supervisor refuses the request."""
        request = ForgeRequest(bool(self.roots), self.request.path, self.shows, body, tuple(items))
        reply: str = await self.call(Vouch, self.request.method, request)
        return reply.split()

    async def run(self) -> None:
        step, *details = await self.tell()
        if step in ("push", "batch", "graphql"):
            step, *details = await self.tell(*await self.read(step, details))
        if step == "signed" or (step == "fetch" and not await self.probe(*details)):
            self.number = int(details[0])
        elif self.shows == "stand-in":
            del self.request.headers["authorization"]

    async def read(self, step: str, details: list[str]) -> tuple[Body, list[str]]:
        growing = bodies.decoded(self.peek(), self.request.headers.get("content-encoding", "").lower())
        try:
            async with asyncio.timeout(BODY_SECONDS):
                if step == "push":
                    self.push = await bodies.read_push(growing)
                    return "push", bodies.push_items(self.push)
                body = await bodies.whole(growing)
            if step == "graphql":
                return "graphql", await self.operations(body, int(details[0]), details[1:])
            operation, self.content = bodies.read_batch(body)
            return operation, []
        except ValueError as error:
            return "unreadable", [str(error)]
        except RecursionError:
            return "unreadable", ["it is nested too deeply"]
        except TimeoutError:
            return "unreadable", [f"it did not come within {BODY_SECONDS} s"]

    async def probe(self, number: str, repository: str) -> bool:
        """Whether anyone may fetch it. Git too runs the user's credential helper only if it must."""
        if int(number) not in self.is_public:
            target = f"{repository}/info/refs?service=git-upload-pack"
            headers = [("user-agent", "git/2 (pinfold)"), ("git-protocol", "version=2")]
            status, _ = await exchange(self.request.host, self.request.port, self.roots, target, headers)
            self.is_public[int(number)] = status == 200
        return self.is_public[int(number)]

    async def operations(self, body: bytes, number: int, own: list[str]) -> list[str]:
        from egress.protocols import graphql
        from egress.rules.github import operations

        parsed, self.content = graphql.read(body)
        self.request.headers["content-type"] = "application/json"
        uses = operations.uses(parsed)
        answers: dict[str, Any] = {}
        if doubtful := operations.in_doubt(uses, own):
            headers = [("user-agent", "pinfold"), ("content-type", "application/json")]
            headers.append(("authorization", await self.value_of(number)))
            host, port, inquiry = self.request.host, self.request.port, operations.inquiry(doubtful, own)
            _, reply = await exchange(host, port, self.roots, "/graphql", headers, inquiry)
            with contextlib.suppress(ValueError):  # What the forge has not vouched for is a question.
                answers = json.loads(reply).get("data") or {}
        return operations.paths(uses, own, answers)

    def refusal(self, failure: Failure) -> http.Response | None:
        """One in the client's own protocol, where it would not show a plain one."""
        if self.push and self.push.updates and failure.status == 403:
            content = git.refusal(self.push, {it.ref: str(failure) for it in self.push.updates})
            return http.Response.make(200, content, {"content-type": "application/x-git-receive-pack-result"})
        if self.request.host == "api.github.com" or "/info/lfs/" in self.request.path:
            message = json.dumps({"message": str(failure)})
            return http.Response.make(failure.status, message, {"content-type": "application/json"})
        return None

    async def note(self, response: http.Response) -> None:
        """Log that git was turned away, and keep a list's further pages under the repository's name."""
        is_turned_away = response.status_code == 401 and self.shows != "other"
        if is_turned_away and git_service(self.request.method, self.request.path):
            with contextlib.suppress(Failure):
                await self.tell("turned away")
        if "link" in response.headers and (named := re.match(r"/repos/[\w.-]+/[\w.-]+/", self.request.path)):
            response.headers["link"] = re.sub(r"/repositories/\d+/", named[0], response.headers["link"])
