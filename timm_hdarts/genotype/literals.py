"""Reads the Python literals that other packages print. They are parsed, never evaluated."""

import ast
import re
import warnings
from typing import Any

from timm_hdarts.errors import GenotypeError
from timm_hdarts.genotype.schema import MAX_NODES

MAX_CHARACTERS = 100_000
_MAX_NESTING = 8
# Word processors and web pages change quotes and spaces.
_ASCII_TRANSLATION = str.maketrans("\u2018\u2019\u201c\u201d\u00a0", "''\"\" ")
# Calls that stand for their argument, such as the `np.int64(0)` that NumPy 2 prints.
_CONVERSIONS = ("list", "tuple", "array", "tensor", "int32", "int64", "float32", "float64", "str_")


def parse_expression(text: str, description: str) -> ast.expr:
    """Parses `text` up to the bracket that closes its first one.

    Args:
        text: A call or a container, followed by anything.
        description: The name of the expression in error messages.
    """
    nesting = 0
    for bracket in re.finditer(r"#.*|[][(){}]", text[:MAX_CHARACTERS]):
        nesting += (bracket[0] in "([{") - (bracket[0] in ")]}")
        if nesting > _MAX_NESTING:
            raise GenotypeError(f"{description} nests brackets more than {_MAX_NESTING} deep")
        if nesting == 0:
            try:
                with warnings.catch_warnings(action="ignore"):
                    return ast.parse(text[: bracket.end()].translate(_ASCII_TRANSLATION), mode="eval").body
            except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
                raise GenotypeError(f"{description} is not well formed: {error}") from None
    raise GenotypeError(f"{description} is not closed within {MAX_CHARACTERS:,} characters; is the text truncated?")


def read_literal(node: ast.expr, description: str) -> Any:
    """Returns the value of `node`, with every sequence as a list.

    Args:
        node: A part of the result of `parse_expression`.
        description: The name of the value in error messages.
    """
    match node:
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name), [argument]) if name in _CONVERSIONS:
            return read_literal(argument, description)
        case ast.Call(ast.Name("range"), [ast.Constant(int(start)), ast.Constant(int(stop))], []):
            return list(range(start, stop)[: MAX_NODES + 1])
        case ast.List(items) | ast.Tuple(items):
            return [read_literal(item, description) for item in items]
        case ast.Dict(keys, values) if all(isinstance(key, ast.Constant) for key in keys):
            names = [str(read_literal(key, description)) for key in keys if key]
            return {name: read_literal(value, description) for name, value in zip(names, values, strict=True)}
        case ast.Constant(value):
            return value
    raise GenotypeError(f"{description} may hold only lists, tuples, names in quotes, numbers and range(start, stop)")
