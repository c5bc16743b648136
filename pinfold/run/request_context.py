"""What the request socket is given of a run. A run that gets no request does not import this."""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, cast

from egress.rules.hosts import HostPolicy
from fsguard.rules.paths import FilePolicy
from fsguard.wall import Wall
from pinfold.accounts.outside import Outside
from pinfold.accounts.supply import Supply
from pinfold.errors import PinfoldError
from pinfold.interpreter import Helper
from pinfold.log.record import Answer, Record
from pinfold.policy.compile.git import Repository
from pinfold.policy.settings import Settings, is_open
from pinfold.requests.call import MacHolding
from pinfold.run.outlet import Outlet
from pinfold.run.services import Services

if TYPE_CHECKING:
    from pinfold.run.shims import ShimmedWall


class RequestContext:
    """What requests may use of a run, as a `pinfold.requests.call.Context`.

    `repository` is the one that was there at launch.
    """

    def __init__(
        self,
        services: Services,
        outlet: Outlet,
        repository: Repository | None,
        environ: Mapping[str, str],
        publish: Callable[[int], None],
        wall: Wall,
        holder: object,
    ) -> None:
        self._services, self._repository, self._environ = services, repository, environ
        self.wall_pids, self._import_path = wall.pids, outlet.import_path
        self._publish, self._wall, self._holder = publish, wall, holder
        self.has_shims = wall.name == "seatbelt"
        self.record, self.ask = services.record, services.ask
        self.denials, self.settings_with, self.grant = (
            services.log.denied,
            services.settings_with,
            services.grant,
        )
        self.answers: dict[Record, tuple[Answer, float]] = {}
        self.supplies: Sequence[Supply] = (
            [it for _, it in outlet.gathered.accounts] if outlet.gathered else []
        )

    @property
    def settings(self) -> Settings:
        return self._services.settings

    @property
    def hosts(self) -> HostPolicy:
        return self._services.hosts

    @property
    def seatbelt_files(self) -> FilePolicy:
        return cast("ShimmedWall", self._wall).files

    @property
    def holding(self) -> MacHolding:
        return cast(MacHolding, self._holder)

    def is_protected(self, path: bytes) -> bool:
        return cast("ShimmedWall", self._wall).is_protected(path)

    def open_binary(self, path: str) -> None:
        cast("ShimmedWall", self._wall).open_binary(path)

    def publish(self, port: int) -> None:
        self._publish(port)

    def pasted_within(self, seconds: float, use_up: bool = False) -> bool:
        pressed = self._services.last_paste
        if use_up:
            self._services.last_paste = None
        return pressed is not None and time.monotonic() - pressed < seconds

    def start_helper(self, module: str, accepts: Sequence[type]) -> Helper:
        return Helper(module, self._import_path, accepts)

    def fail(self, cause: str) -> None:
        self._services.fail(PinfoldError(cause))

    def outside(self) -> Outside:
        """A new one each time, since a reload may have opened more to the tree."""
        opens = functools.partial(is_open, self.settings)
        return Outside(self.settings.workspace, self._environ, opens).at(self._repository)
