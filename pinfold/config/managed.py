"""Which file may hold which key, and what the managed policy forbids outright."""

from collections.abc import Sequence

from pinfold.config import discovery
from pinfold.config.discovery import Site
from pinfold.config.keys import KEYS
from pinfold.config.layers import Layer, setting
from pinfold.config.settings import Approval
from pinfold.errors import PinfoldError

SPEAKERS = {"user": ("user", "flags"), "managed": ("managed",)}


def refuse_misplaced_keys(site: Site, layers: Sequence[Layer]) -> None:
    for layer in layers:
        for key in layer.values:
            only = KEYS[key].only
            if only and (layer.builtin or layer.owner not in SPEAKERS[only]):
                own = f"your own config, {discovery.user_folder(site.environ)}/config.toml"
                place = own if only == "user" else f"the managed policy, {discovery.MANAGED_FILE}"
                raise PinfoldError(f"{layer.source}: `{key}` is valid only in {place}. Remove it here.")


def forbidden(layers: Sequence[Layer]) -> dict[str, str]:
    return {
        entry.match: f"{layer.source} forbids that" + (f": {entry.reason}" if entry.reason else "")
        for layer in layers
        for entry in layer.entries("managed.forbid")
    }


def accepted_losses(layers: Sequence[Layer]) -> frozenset[str]:
    refusal = forbidden(layers).get("accept-loss")
    accepted = [(layer, entry.match) for layer in layers for entry in layer.entries("wall.accept")]
    if refusal and accepted:
        layer, name = accepted[0]
        fix = "Leave out --accept-loss." if layer.owner == "flags" else "Remove wall.accept."
        raise PinfoldError(f"{layer.source}: the loss `{name}` cannot be accepted, as {refusal}. {fix}")
    return frozenset(name for _, name in accepted)


def approval(layers: Sequence[Layer]) -> Approval:
    chosen = Approval(setting(layers, "approval.policy")[0], setting(layers, "approval.timeout")[0])
    return chosen._replace(policy="never") if "questions" in forbidden(layers) else chosen
