"""Translates the errors of the Hugging Face Hub client into messages for the user."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import constants, errors

from timm_hdarts.errors import HdartsError


@contextmanager
def translate_hub_errors(repo: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (reason := _format_reason(error) or _format_client_error(error)) is None:
            raise
        raise HdartsError(f"{repo}: {reason}") from None


def _format_reason(error: BaseException) -> str | None:
    offline = "offline mode is on (HF_HUB_OFFLINE)"
    unreachable = "the connection to the Hub failed"
    match error:
        case errors.OfflineModeIsEnabled():
            return offline
        case errors.LocalEntryNotFoundError(__cause__=errors.HfHubHTTPError() as cause):
            return _format_reason(cause)
        case errors.LocalEntryNotFoundError():
            return f"{offline if constants.HF_HUB_OFFLINE else unreachable}, and there is no cached copy"
        case errors.HFValidationError():
            return "not a valid repository name, which looks like USER/NAME"
        case errors.GatedRepoError():
            return "the repository is gated. Accept its conditions on the Hub, and run `hf auth login` or set HF_TOKEN"
        case errors.HfHubHTTPError():
            status = error.response.status_code
            if isinstance(error, errors.RepositoryNotFoundError) or status == 404:
                return "not found on the Hub. Check the name; a private repository needs `hf auth login` or HF_TOKEN"
            if status in (401, 403):
                return f"the Hub refused access ({status}). Check the token's rights, or run `hf auth login` again"
            return f"the Hub answered {status}: {error.server_message or 'try again later'}"
    # huggingface_hub lets its HTTP library's errors through, and that library differs between its releases.
    if any(kind.__name__ == "TransportError" for kind in type(error).__mro__):
        return f"{unreachable} ({error}); try again"
    return _format_reason(error.__cause__) if error.__cause__ else None


def _format_client_error(error: BaseException) -> str | None:
    """Describes any other error inside the client: a malformed response or a failed transfer has no type of its own."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    if any(module.startswith("huggingface_hub.") for module in modules):
        return f"the request to the Hub failed ({type(error).__name__}: {str(error)[:300]})"
    return None
