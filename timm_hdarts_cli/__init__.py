"""The `hdarts` command.

It stands outside `timm_hdarts` because importing that package imports timm and PyTorch, which takes seconds. Each
command imports what it needs, so help and usage errors are immediate.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from timm_hdarts_cli import genotypes, models, runs, searches

app = typer.Typer(
    help="Search for image classifiers with multi-level DARTS, train them, and use them as timm models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)
for module in (runs, searches, genotypes, models):
    app.add_typer(module.app)


def main() -> None:
    with exit_on_user_error():
        app(prog_name="hdarts")


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Ends the program with a message, in place of a traceback, on an error that the user can act on."""
    try:
        yield
    except Exception as error:
        from timm_hdarts.errors import HdartsError

        if not isinstance(error, HdartsError | OSError):
            raise
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
