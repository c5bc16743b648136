"""The reader for YAML.

It works on the parser's nodes and builds no objects from tags. Each scalar keeps its spelling, since tools
disagree on what `no` and `1.10` mean.
"""

import io
from collections.abc import Iterator
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, ScalarNode, SequenceNode

from pinfold.home.masking.documents import mask_document
from pinfold.home.masking.masker import Masker
from pinfold.home.masking.results import Flaw, ReadError

# Aliases let a small file stand for a huge one.
MOST_NODES = 50_000
TAG = "tag:yaml.org,2002:"


class Scalar(str):
    """A scalar's text, and the node that says how it was written."""

    node: Any


def to_plain(node: Any, budget: Iterator[int]) -> Any:
    if next(budget, None) is None:
        raise ReadError(flaw=Flaw.TOO_COMPLEX)
    if isinstance(node, SequenceNode):
        return [to_plain(item, budget) for item in node.value]
    if isinstance(node, MappingNode):
        if not all(isinstance(name, ScalarNode) for name, _ in node.value):
            raise ReadError(node.start_mark.line + 1)
        return {to_plain(name, budget): to_plain(value, budget) for name, value in node.value}
    scalar = Scalar(node.value)
    scalar.node = node
    return scalar


def to_node(value: Any) -> Any:
    if isinstance(value, list):
        return SequenceNode(f"{TAG}seq", [to_node(item) for item in value])
    if isinstance(value, dict):
        return MappingNode(f"{TAG}map", [(to_node(name), to_node(item)) for name, item in value.items()])
    if isinstance(value, Scalar):
        return ScalarNode(value.node.tag, str(value), style=value.node.style)
    return ScalarNode(f"{TAG}str", value, style='"')


def mask_yaml(text: str, masker: Masker) -> str:
    try:
        root = YAML(typ="safe", pure=True).compose(text)
    except (YAMLError, AssertionError) as error:  # It asserts that it knows the version in `%YAML`.
        mark = getattr(error, "problem_mark", None)
        raise ReadError(mark.line + 1 if mark else 0) from None
    if root is None:
        return ""
    writer, copy = YAML(typ="safe", pure=True), io.StringIO()
    writer.width = len(text) + 1000
    writer.serialize(to_node(mask_document(to_plain(root, iter(range(MOST_NODES))), masker)), copy)
    return copy.getvalue()
