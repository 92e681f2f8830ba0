"""Selects one `Genotype(...)` call from a genotypes.py file, a search log or any other text."""

import re
from contextlib import suppress
from itertools import islice, pairwise

from timm_hdarts.errors import GenotypeError
from timm_hdarts.genotype.darts_text import parse_darts_call
from timm_hdarts.genotype.literals import MAX_CHARACTERS
from timm_hdarts.genotype.schema import Genotype

CALL_START = re.compile(r"Genotype\s*\(")
MAX_CALLS = 10_000
_MAX_PREFIX_LENGTH = 200
_MAX_LISTED_NAMES = 50

# A line comment, or a triple-quoted string. One that starts its line is a docstring or a block comment.
_COMMENT_OR_STRING = re.compile(r"""(?m)^[ \t]*+#.*|(?P<indent>^[ \t]*+)?(?P<quote>"{3}|'{3})(?s:.*?)(?P=quote)""")
_TRAILING_COMMENT = re.compile(r"(?:\)|= *\w++)[ \t,]*+#.*\Z")
# What precedes a named call: `NAME = `, `NAME: Genotype = gt.`, `"NAME": "` or `table["NAME"] = `.
_NAME_PREFIX = re.compile(
    r"""(?:['"](?P<key>[\w.+-]++)['"](?:\s*+:|\]\s*+=)|\b(?P<name>\w++)(?:: *+[\w.]*Genotype)?\s*+=)"""
    r"""[\s\\('"]*+[\w.]*+\Z"""
)
# `NAME = OTHER_NAME` or `"NAME": OTHER_NAME`.
_ALIAS = re.compile(
    r"""(?m)(?:^(?P<name>\w++)[ \t]*+=|['"](?P<key>[\w.+-]++)['"][ \t]*+:)[ \t]*+(?P<target>\w++)[ \t]*+(?=[,}#]|$)"""
)
_LITERAL_EDGE = re.compile(r"""\w['"\u2019\u201d]\)?\s*+,\s*+(?:[\w.]*+\()?\d""")


def select_genotype(text: str, selector: str | None) -> Genotype:
    """Returns one genotype of `text`. The others may be malformed, or use operations that this package lacks.

    Args:
        text: Text with at least one `Genotype(...)` call.
        selector: The name that a call is assigned to, "last", an index from 0, or None if all calls must be equal.
    """
    text = re.sub(r"\r\n?", "\n", text)
    uncommented = _COMMENT_OR_STRING.sub(_remove_comment, text)
    calls, names = _find_calls(uncommented if CALL_START.search(uncommented) else text)
    if selector is None:
        if (genotype := _parse_if_equal(list(dict.fromkeys(calls)))) is not None:
            return genotype
        problem = f"the text holds {len(calls):,} genotypes that are not all equal"
    elif selector in names:
        return parse_darts_call(names[selector])
    elif selector == "last":
        return parse_darts_call(calls[-1])
    elif re.fullmatch(r"[0-9]{1,9}", selector) and int(selector) < len(calls):
        return parse_darts_call(calls[int(selector)])
    else:
        problem = f"the text has no genotype {selector[:100]!r}"
    listed_names = ", ".join(islice(names, _MAX_LISTED_NAMES)) + (", ..." if len(names) > _MAX_LISTED_NAMES else "")
    raise GenotypeError(
        f"{problem}. Select one with FILE:last or FILE:INDEX (0 to {len(calls) - 1})"
        + (f", or with FILE:NAME, where NAME is one of {listed_names}" if names else "")
    )


def _remove_comment(match: re.Match[str]) -> str:
    is_value = match["quote"] and match["indent"] is None
    return match[0] if is_value else ""


def _find_calls(text: str) -> tuple[list[str], dict[str, str]]:
    """Returns the text from the start of each call, in order and by name. A later assignment replaces an earlier."""
    starts = [match.start() for match in islice(CALL_START.finditer(text), MAX_CALLS + 1)]
    if len(starts) > MAX_CALLS:
        raise GenotypeError(f"a file may hold at most {MAX_CALLS:,} genotypes")
    calls, ignored_calls, names = [], [], {}
    for start, end in pairwise([*starts, len(text)]):
        call, prefix = text[start : min(end, start + MAX_CHARACTERS)], text[max(0, start - _MAX_PREFIX_LENGTH) : start]
        assignment = _NAME_PREFIX.search(prefix)
        is_top_level = assignment is not None and prefix[: assignment.start()][-1:] in ("", "\n")
        # A class definition, or a call in a function, has variables in place of edges.
        if _TRAILING_COMMENT.search(prefix) or not (is_top_level or _LITERAL_EDGE.search(call)):
            ignored_calls.append(call)
        else:
            calls.append(call)
            if assignment:
                names[assignment["name"] or assignment["key"]] = call
        for alias in _ALIAS.finditer(call):
            if alias["target"] in names:
                names[alias["name"] or alias["key"]] = names[alias["target"]]
    return calls or ignored_calls, names


def _parse_if_equal(calls: list[str]) -> Genotype | None:
    if len(calls) == 1:
        return parse_darts_call(calls[0])
    with suppress(GenotypeError):
        first = parse_darts_call(calls[0])
        if all(parse_darts_call(call) == first for call in calls[1:]):
            return first
    return None
