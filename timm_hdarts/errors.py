"""The package's exceptions."""


class HdartsError(Exception):
    """A failure that the user can act on. The command line prints its message without a traceback."""


class InputError(HdartsError, ValueError):
    """A bad setting, file or dataset."""


class GenotypeError(InputError):
    """A genotype that is malformed or cannot be found."""


class WeightsError(HdartsError, RuntimeError):
    """Weights that are missing, unreadable or made for another network."""


class FallbackError(HdartsError, RuntimeError):
    """The fused backend does not apply to a call under `use_backend("fused", strict=True)`."""


class UnsupportedError(Exception):
    """Internal: the fused kernels cannot run a call. The message is the reason for the fallback."""


def require_range(name: str, value: object, minimum: int, maximum: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or not minimum <= value <= maximum:
        raise InputError(f"{name} must be an integer from {minimum} to {maximum:,}, not {value!r}")
