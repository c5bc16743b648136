"""Which file may hold which key, and the managed policy's clauses that are not plain rules."""

from collections.abc import Iterator, Sequence

from egress.names import normalise
from egress.policy import HostPolicy, parse_rule
from fsguard.paths import FilePolicy
from fsguard.policy import Policy
from pinfold.config import discovery
from pinfold.config.discovery import Site
from pinfold.config.keys import KEYS
from pinfold.config.layers import Layer, compile_entries, setting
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


def with_ceiling(hosts: HostPolicy, layers: Sequence[Layer]) -> HostPolicy:
    stating = [layer for layer in layers if "managed.hosts" in layer.values]
    if not stating:
        return hosts
    listed = compile_entries(
        stating, "managed.hosts", lambda layer, entry: parse_rule(entry.match, "allow", layer.source)
    )
    ceiling = [rule for _, rule in listed]
    refuse_redirection(HostPolicy(ceiling), layers, stating[0].source)
    return HostPolicy(hosts.rules, hosts.vetoes, hosts.private, hosts.fixed, ceiling)


def refuse_redirection(ceiling: HostPolicy, layers: Sequence[Layer], source: str) -> None:
    """A name under the ceiling must not be made to lead somewhere else."""
    for layer in (layer for layer in layers if layer.owner != "managed"):
        if layer.values.get("network.upstream"):
            raise PinfoldError(
                f"{layer.source}: network.upstream: {source} limits the hosts, so only it can name a proxy."
            )
        for entry in layer.entries("network.hosts"):
            if ceiling.decide_name(normalise(entry.match)).action == "allow":
                raise PinfoldError(
                    f"{layer.source}: network.hosts: `{entry.match}` is among the hosts that {source} lists, "
                    "so only that file can give it an address."
                )


def refuse_sockets(guard: Policy, layers: Sequence[Layer]) -> None:
    """A listed socket is reachable even in a hidden folder, but not in one that the managed policy hides."""
    source, refusal = layers[-1].source, forbidden(layers).get("sockets")
    for socket in (socket for socket in guard.sockets if socket.source != source):
        if refusal:
            raise PinfoldError(f"{socket.source}: network.sockets: `{socket.text}`: {refusal}. Remove it.")
        files = guard.files
        alone = [rule for rule in files.rules if rule.source == source]
        hiding = FilePolicy("compat", files.workspace, alone, fold_case=files.fold_case)
        if hiding.decide("read", socket.path).action == "deny":
            raise PinfoldError(
                f"{socket.source}: network.sockets: `{socket.text}` is hidden by {source}. Remove it."
            )


def overruled(layers: Sequence[Layer]) -> Iterator[str]:
    """A note for each setting that somebody chose, and that the managed policy has made stricter."""
    others = [layer for layer in layers if layer.owner != "managed"]
    for key in (key for key in layers[-1].values if KEYS[key].order):
        (chosen, chooser), (value, source) = setting(others, key), setting(layers, key)
        if chosen != value and chooser != "baseline":
            yield f"{chooser} sets {key} to {chosen}, but {source} holds it at {value}."
