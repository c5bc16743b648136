"""Puts srt's settings, and the latest line from `--control-fd`, among the sources of a policy."""

from collections.abc import Mapping
from typing import Any

from pinfold.policy.keys import Entry
from pinfold.policy.layers import Layer, validate
from pinfold.policy.options import Options
from pinfold.policy.site import Site, Sources
from pinfold.srt.reading import (
    HOST_LISTS,
    REQUEST_LISTS,
    SrtValues,
    excluded_domains,
    read_settings,
    unenforceable,
)
from pinfold.srt.translation import Translation, translate, translate_hosts

UPDATE = "--control-fd"


def updated(values: SrtValues, line: bytes) -> SrtValues:
    """Apply a line from `--control-fd`: a whole settings file, of which only the host lists take effect."""
    update = read_settings(line, UPDATE)
    for key in (f"network.{name}" for name in REQUEST_LISTS):
        if update.get(key, ()) != values.get(key, ()):
            raise unenforceable(UPDATE, f"a change to `{key}` during a run", "Start a new run.")
    if values.get("credentials.envVars") and set(excluded_domains(update)) - set(excluded_domains(values)):
        raise unenforceable(UPDATE, "a new host in `excludeDomains` during a run", "Start a new run.")
    live = [f"network.{name}" for name in HOST_LISTS]
    kept = {key: value for key, value in values.items() if key not in live}
    return kept | {key: update[key] for key in live if key in update}


def final_layers(translation: Translation, source: str, site: Site) -> list[Layer]:
    """A layer for each document of the translation, each to be judged alone."""

    def layer(document: Mapping[str, Any]) -> Layer:
        values = validate(document, source)
        if "filesystem" in document:
            # The baseline points package managers there, whatever the settings say about HOME.
            values["filesystem.write"] = (*values.get("filesystem.write", ()), Entry("$PINFOLD_CACHE"))
        return Layer(source, "repo", site.cwd, values, final=True)

    return [layer(document) for document in translation[:3]]


def inheriting(layer: Layer, environ: Mapping[str, str]) -> Layer:
    """The layer with all of the caller's variables passed, as srt passes them.

    Only a variable that is passed by its exact name replaces a value that the baseline sets.
    """
    names = tuple(Entry(name) for name in environ if name != "TMPDIR")
    return layer._replace(values={**layer.values, "env.pass": names})


def with_srt(sources: Sources, options: Options) -> Sources:
    """The sources with srt's layers added. A settings file replaces the repository's policy."""
    site = sources.site
    values = read_settings(options.srt.data, options.srt.path) if options.srt else {}
    if options.srt_update is not None:
        values = updated(values, options.srt_update)
    if not options.srt:
        return sources._replace(further=tuple(final_layers(translate_hosts(values), UPDATE, site)))
    source = options.srt.path
    translation = translate(values, source, site)
    grants, *denials = final_layers(translation, source, site)
    return sources._replace(
        site=site._replace(grants_workspace=False),
        config=inheriting(grants, site.environ),
        further=tuple(denials),
        notes=tuple(f"{source}: {note}" for note in translation.notes),
    )
