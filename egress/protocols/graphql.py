"""Reads a GraphQL request's body. Only mitmproxy's process loads this, at the first such request."""

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from graphql import GraphQLError, language, value_from_ast_untyped

from egress.rules.graphql import Field, Operation

MOST_TOKENS = 10_000
MOST_FIELDS = 10_000  # Fragments multiply them.

Value = TypeVar("Value")


def unique(pairs: Iterable[tuple[str, Value]]) -> dict[str, Value]:
    """Of two with one name, the server might take the other."""
    listed = list(pairs)
    if len(found := dict(listed)) < len(listed):
        raise ValueError("it gives one name twice")
    return found


class PlainSpelling(language.Visitor):
    """Turns block strings into quoted ones, and refuses an argument or an input field that comes twice."""

    def enter_string_value(self, node: language.StringValueNode, *_: Any) -> language.Node | None:
        return language.StringValueNode(value=node.value) if node.block else None

    def enter_object_value(self, node: language.ObjectValueNode, *_: Any) -> None:
        unique((each.name.value, each) for each in node.fields or ())

    def enter_field(self, node: language.FieldNode, *_: Any) -> None:
        unique((each.name.value, each) for each in node.arguments or ())


def operations(document: language.DocumentNode, given: dict[str, Any]) -> Iterator[Operation]:
    """A document's operations, with their fragments and variables filled in.

    All of them, whichever is to run, and all their fields, whatever a type or a directive leaves out.
    """
    fragments = unique(
        (it.name.value, it) for it in document.definitions if isinstance(it, language.FragmentDefinitionNode)
    )
    count = itertools.count()

    def fields(selected: language.SelectionSetNode | None, variables: dict[str, Any]) -> Iterator[Field]:
        for node in (selected and selected.selections) or ():
            if next(count) > MOST_FIELDS:
                raise ValueError(f"it selects more than {MOST_FIELDS} fields")
            if isinstance(node, language.FieldNode):
                arguments = {
                    it.name.value: value_from_ast_untyped(it.value, variables) for it in node.arguments or ()
                }
                yield Field(node.name.value, arguments, tuple(fields(node.selection_set, variables)))
            elif isinstance(node, language.InlineFragmentNode):
                yield from fields(node.selection_set, variables)
            elif isinstance(node, language.FragmentSpreadNode) and node.name.value in fragments:
                yield from fields(fragments[node.name.value].selection_set, variables)
            else:
                raise ValueError("it uses a fragment that it does not define")

    for node in document.definitions:
        if isinstance(node, language.OperationDefinitionNode):
            declared = unique((it.variable.name.value, it) for it in node.variable_definitions or ())
            defaults = {
                name: value_from_ast_untyped(it.default_value)
                for name, it in declared.items()
                if it.default_value
            }
            yield Operation(node.operation.value, tuple(fields(node.selection_set, defaults | given)))
        elif not isinstance(node, language.FragmentDefinitionNode):
            raise ValueError("it defines a type")


def read(body: bytes) -> tuple[tuple[Operation, ...], bytes]:
    """The operations, and the body to send on. Raises ValueError, whose text quotes nothing.

    That body is written anew from what was understood, so the server's parser can find nothing else in it.
    """
    try:
        match request := json.loads(body):
            case {"query": str(query)} if isinstance(variables := request.get("variables") or {}, dict):
                parsed = language.parse(query, no_location=True, max_tokens=MOST_TOKENS)
            case _:
                raise ValueError("it is not one JSON object with a `query`")
        document = language.visit(parsed, PlainSpelling())
        rewritten = {"query": language.print_ast(document), "variables": variables}
        if isinstance(name := request.get("operationName"), str):
            rewritten["operationName"] = name
        return tuple(operations(document, variables)), json.dumps(rewritten).encode()
    except (json.JSONDecodeError, UnicodeError, GraphQLError):
        raise ValueError("it is not GraphQL in JSON") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
