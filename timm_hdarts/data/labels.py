"""Numbers the classes of a dataset's label values."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from timm.utils.misc import natural_key

from timm_hdarts.errors import InputError

ClassNames = Sequence[object] | Mapping[int, object]  # by integer label

_MISSING_LABELS = (-1, -100)  # Hugging Face's marker of an unlabeled image, and PyTorch's ignore_index
_BINARY_SVM_LABELS = {-1, 1}
_MAX_INTEGER_LABEL = 2**53  # float64 holds all smaller integers exactly


def encode_labels(values: Any, class_names: ClassNames | None, owner: str) -> tuple[np.ndarray, list[str]]:
    """Returns the class index of each value, and the class names. The index is -1 where the value is missing.

    Without `class_names`, the classes are the values that occur, in ascending order.

    Args:
        values: Class names or integers. None, NaN and "" are missing values. So are -1 and -100, unless they have a
            name, another value is negative, or the values are -1 and 1.
        class_names: The names of the integer values, if they have any.
        owner: The origin of `values`, for error messages.
    """
    integers = parse_integer_labels(values, owner)
    if integers is None:
        classes = sorted({str(value) for value in set(values) if value}, key=lambda name: (natural_key(name), name))
        return _look_up_labels(values, classes), classes
    present = {int(value) for value in np.unique(integers[~np.isnan(integers)])}
    if class_names:
        names = class_names if isinstance(class_names, Mapping) else dict(enumerate(class_names))
        if unnamed := [value for value in present if value >= 0 and value not in names]:
            raise InputError(
                f"{owner} must hold one class index per image, but none of the {len(names):,} classes has the index "
                f"{min(unnamed)}"
            )
    else:
        has_negative_classes = any(value < 0 and value not in _MISSING_LABELS for value in present)
        is_signed = has_negative_classes or present == _BINARY_SVM_LABELS
        names = {value: value for value in present if value >= 0 or is_signed}
    return _look_up_labels(integers.tolist(), sorted(names)), [str(names[value]) for value in sorted(names)]


def parse_integer_labels(values: Any, owner: str) -> np.ndarray | None:
    """Returns the values as float64, with NaN for None, or returns None if they are class names.

    Args:
        values: See `encode_labels`.
        owner: The origin of `values`, for error messages.
    """
    if all(value is None or isinstance(value, str) for value in values):
        return None
    error = InputError(f"{owner} must hold one class index, or one class name, per image")
    try:
        numbers = np.asarray(values, float)
    except (TypeError, ValueError, OverflowError):
        raise error from None
    known = numbers[~np.isnan(numbers)]
    if (
        numbers.shape[1:] not in ((), (1,))
        or (known != known.round()).any()
        or (abs(known) >= _MAX_INTEGER_LABEL).any()
    ):
        raise error
    return numbers.ravel()


def _look_up_labels(values: Any, class_values: Sequence[object]) -> np.ndarray:
    label_by_value = {value: label for label, value in enumerate(class_values)}
    return np.array([label_by_value.get(value, -1) for value in values], np.int32)
