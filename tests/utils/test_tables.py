import pytest
from hypothesis import given
from hypothesis import strategies as st

from timm_hdarts.utils.tables import escape_spreadsheet_text

FORMULAS = ["=1+1", "+a", "-a", "@SUM(A1)", " =1", "\tx", "\rx", "\uff1d1", "'quoted"]
CONVERTED = ["007", "1.10", "1e5", "50%", "$5", "3/4", "1-2", "9:30 am", "SEPT2", "1-Mar", "true", "#N/A", "1" * 16]
ORDINARY = ["", "cat", "0", "42", "n01440764", "007.png", "./1/2.jpg", "/a/b=c.png", "may", "mayfly 2", "3d", "é, ü"]


@pytest.mark.parametrize("text", FORMULAS + CONVERTED)
def test_formulas_and_convertible_values_are_escaped(text):
    assert escape_spreadsheet_text(text) == f"'{text}"


@pytest.mark.parametrize("text", ORDINARY)
def test_ordinary_text_is_unchanged(text):
    assert escape_spreadsheet_text(text) == text


@given(st.text("'=+-@ \t017.e/a"))
def test_escape_is_reversible_and_starts_no_formula(text):
    escaped = escape_spreadsheet_text(text)
    assert escaped.removeprefix("'") == text
    assert not escaped.lstrip().startswith(("=", "+", "-", "@"))
