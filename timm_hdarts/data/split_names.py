"""Recognizes the role of a split by its name."""

import functools
import os
import re
import unicodedata
from collections.abc import Container, Sequence

from timm_hdarts.errors import InputError

TRAIN_NAMES = ("train", "training")
VALIDATION_NAMES = ("val", "valid", "validation", "eval")
TEST_NAMES = ("test", "testing")
EVAL_NAMES = VALIDATION_NAMES + TEST_NAMES  # in order of preference
UNSPLIT_NAME = "dataset"  # the only split of a dataset that has none
_SPLIT_WORD = re.compile(rf"({'|'.join(TRAIN_NAMES + EVAL_NAMES)})(?:set|data|dataset|images|imgs)?")


def parse_split_word(name: str) -> str | None:
    """Returns the one word of `TRAIN_NAMES` or `EVAL_NAMES` in a name such as train_set, seg_test or TestData."""
    name = unicodedata.normalize("NFKC", name)
    tokens = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    words = [match[1] for token in tokens if (match := _SPLIT_WORD.fullmatch(token))]
    return words[0] if len(words) == 1 else None


def is_split_name(name: str) -> bool:
    """Returns whether `name` holds nothing but a split word, as test_set and val2017 do and test_tube does not."""
    return bool(_SPLIT_WORD.fullmatch(re.sub(r"[\W\d_]", "", unicodedata.normalize("NFKC", name).lower())))


@functools.lru_cache(maxsize=4096)
def parse_split_role(name: str) -> str | None:
    """Returns "train", "val", "test" or None. `name` is not a directory's, so it may also be dev."""
    word = "val" if name.lower() == "dev" else parse_split_word(name)
    return next((names[0] for names in (TRAIN_NAMES, VALIDATION_NAMES, TEST_NAMES) if word in names), None)


def find_directory_role(path: str, classes: Container[str]) -> str | None:
    """Returns the role of the first directory in `path` that has one and is not among `classes`."""
    directories = path.split(os.sep)[:-1]  # noqa: PTH206 - pathlib is slow at this scale
    return next(filter(None, (parse_split_role(name) for name in directories if name not in classes)), None)


def select_split(names: Sequence[str], words: tuple[str, ...], owner: str) -> list[str]:
    """Returns the `names` that stand for one of `words`, in order of preference. `owner` names the dataset."""
    selected: list[str] = []
    for word in words:
        matches = [name for name in names if ("val" if name == "dev" else parse_split_word(name)) == word]
        if word in matches:
            matches = [word]
        if len(matches) > 1 and not selected:
            remedy = "" if word in TRAIN_NAMES else ", or pass --holdout to train and --split to evaluate"
            raise InputError(
                f"{matches[0]!r} and {matches[1]!r} in {owner} could both be the {word} split; rename the one to use "
                f"to {word}{remedy}"
            )
        selected += matches
    return selected
