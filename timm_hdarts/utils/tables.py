"""Escapes the text cells of CSV files, so that a spreadsheet neither evaluates nor converts them."""

import re
import unicodedata

_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?|oct(?:ober)?"
    r"|nov(?:ember)?|dec(?:ember)?)"
)
_FORMULA_PREFIXES = ("=", "+", "-", "@", "'")  # an apostrophe is escaped too, so that the escape can be reversed
_UNCHANGED_INTEGER = re.compile(r"0|[1-9][0-9]{0,10}")  # a longer one is displayed in scientific notation
_CONVERTED_VALUE = re.compile(
    rf"""
    [($€£¥.,]* \d [\d\s.,:/-]* (?:e[+-]?\d+ | [ap]m | [%)$€£¥])?  # 007, 1.10, 1e5, 50%, 3/4, 2024-01-02, 9:30 am
    | (?:\d+[\s./-]*)? {_MONTH} [\s./-]* \d[\d\s,/-]* | \d+[\s./-]* {_MONTH}  # SEPT2, 1-Mar
    | true | false | \#(?:n/a | [a-z/0]+[!?])
    """,
    re.IGNORECASE | re.VERBOSE,
)


def escape_spreadsheet_text(text: str) -> str:
    """Prefixes an apostrophe to text that a spreadsheet would evaluate (`=1+1`) or convert (`007`, `3/4`, `true`).

    Other text is returned unchanged, including an integer such as `7`, which a spreadsheet displays and saves as it
    is. `removeprefix("'")` restores the original in all cases.

    Args:
        text: The content of one cell, before CSV quoting.
    """
    if _UNCHANGED_INTEGER.fullmatch(text):
        return text
    normalized = unicodedata.normalize("NFKC", text).strip()  # some spreadsheets accept full-width signs and digits
    is_formula = text.startswith(("\t", "\r", "\n")) or normalized.startswith(_FORMULA_PREFIXES)
    return f"'{text}" if is_formula or _CONVERTED_VALUE.fullmatch(normalized) else text
