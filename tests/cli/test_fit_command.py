import pytest
from typer.testing import CliRunner

from timm_hdarts.errors import InputError
from timm_hdarts_cli import app


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--max-params", "0.1k"), "no network fits the budget"),
        (("--max-mult-adds", "1k"), "no network fits the budget"),
        (("--max-params", "small"), "'small' is not a number"),
        (("--time", "2s"), "a time budget of 2s is too short"),
        (("--teacher", "missing"), "missing is neither a model directory nor a timm model"),
    ],
)
def test_impossible_request_is_refused_before_any_work(arguments, message, images, tmp_path):
    result = CliRunner().invoke(app, ["fit", str(images), "--out", str(tmp_path), *arguments])
    assert isinstance(result.exception, InputError) and message in str(result.exception)
    assert not list(tmp_path.glob("[a-z]*"))
