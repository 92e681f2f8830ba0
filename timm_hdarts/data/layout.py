"""Finds the splits of an image directory, and the class directories of each split."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from timm_hdarts.data.layout_checks import (
    check_class_directories,
    find_label_files,
    is_shard_name,
    list_image_subdirectories,
    list_loose_images,
)
from timm_hdarts.data.readers.image_folder import ClassDirectories, ImageFolderReader, list_directory, list_images
from timm_hdarts.data.split_names import EVAL_NAMES, TRAIN_NAMES, UNSPLIT_NAME, parse_split_word
from timm_hdarts.data.subset import Subset, format_names
from timm_hdarts.errors import InputError

_MAX_SPLIT_COUNT = 10
_MAX_UNNAMED_SPLIT_COUNT = 4
# A split that has one of these as its only subdirectory has no labels.
_UNLABELED_NAMES = ("images", "image", "imgs", "img", "data", "unknown", "unlabeled", "unlabelled")


@dataclass(frozen=True)
class DirectorySplit:
    """A directory of class directories. With `nested_word`, the split is one subdirectory of each class."""

    name: str
    directory: Path
    nested_word: str | None = None
    may_hold_splits: bool = False  # whether its subdirectories could be splits with unknown names

    def has_classes(self) -> bool:
        names = [path.name.lower() for path in list_image_subdirectories(self.directory)]
        return len(names) > 1 or any(name not in _UNLABELED_NAMES for name in names)

    def load(self, data_version: int) -> Subset:
        classes = self.list_classes(check=data_version > 1)
        return Subset.from_reader(ImageFolderReader(self.directory, classes, data_version), self.name)

    def list_classes(self, check: bool = True) -> ClassDirectories:
        """Returns each class's name and directory. With `check`, it refuses directories that are not classes."""
        directories = list_image_subdirectories(self.directory)
        if self.nested_word:
            return [
                (directory.name, subdirectory)
                for directory in directories
                for subdirectory in list_image_subdirectories(directory)
                if parse_split_word(subdirectory.name) == self.nested_word
            ]
        if check or not directories:
            inner_names = check_class_directories(self.directory, directories, _UNLABELED_NAMES)
            _check_no_splits(inner_names)
            if self.may_hold_splits:
                _check_no_unnamed_splits(inner_names)
        return [(directory.name, directory) for directory in directories]


def create_single_split(root: Path, may_hold_splits: bool = False) -> dict[str, DirectorySplit]:
    return {UNSPLIT_NAME: DirectorySplit(UNSPLIT_NAME, root, may_hold_splits=may_hold_splits)}


def has_training_classes(root: Path) -> bool:
    """Returns whether two subdirectories of `root`, or of its training split, are named like classes."""
    directories = list_image_subdirectories(root)
    training = [path for path in directories if parse_split_word(path.name) in TRAIN_NAMES]
    if training and 2 * sum(bool(parse_split_word(path.name)) for path in directories) >= len(directories):
        directories = list_image_subdirectories(skip_repeated_name(training[0]))
    names = [path.name.lower() for path in directories]
    return sum(not (name in _UNLABELED_NAMES or is_shard_name(name)) for name in names) > 1


def find_split_directories(root: Path) -> dict[str, DirectorySplit]:
    """Returns the subdirectories of `root` that are named like splits, by their word, whatever they hold."""
    return _find_split_directories(list_image_subdirectories(root))[0]


def _find_split_directories(directories: list[Path]) -> tuple[dict[str, DirectorySplit], dict[Path, str]]:
    words = {directory: word for directory in directories if (word := parse_split_word(directory.name))}
    if 2 * len(words) <= len(directories):  # among many classes, bullet_train and test_tube are classes too
        words = {directory: word for directory, word in words.items() if directory.name.lower() == word}
    by_word: dict[str, Path] = {}
    for directory, word in sorted(words.items(), key=lambda item: item[0].name.lower() != item[1]):
        if word in by_word and by_word[word].name.lower() != word and list_image_subdirectories(directory):
            raise InputError(
                f"{by_word[word]} and {directory} could both be the {word} split; rename the one to use to {word}"
            )
        by_word.setdefault(word, directory)
    splits = {word: DirectorySplit(path.name.lower(), skip_repeated_name(path)) for word, path in by_word.items()}
    return splits, words


def find_splits(root: Path) -> dict[str, DirectorySplit]:
    """Returns the splits by their word in `TRAIN_NAMES` or `EVAL_NAMES`. It is empty if `root` holds classes."""
    directories = list_image_subdirectories(root)
    splits, words = _find_split_directories(directories)
    training = next((splits[word] for word in TRAIN_NAMES if word in splits), None)
    has_eval = any(word in splits for word in EVAL_NAMES)
    others = [directory.name for directory in directories if directory not in words]

    if training is None:
        is_eval_only = not others and all(list_image_subdirectories(split.directory) for split in splits.values())
        return splits if splits and is_eval_only else _find_nested_splits(root, directories)
    if not list_image_subdirectories(training.directory):
        if has_eval and 2 * len(words) > len(directories):  # otherwise `train` is a class
            check_class_directories(training.directory, [], _UNLABELED_NAMES, find_label_files(root))
        return _find_nested_splits(root, directories)
    if others and not has_eval:
        raise InputError(
            f"{training.directory} could be the training split, or one class beside {format_names(others)}. If it is "
            "the split, give it as the data or name the other split val; if it is a class, rename it"
        )
    return splits


def find_version_1_splits(root: Path) -> dict[str, DirectorySplit]:
    """Returns the splits by the rules of data version 1: exact names, and only beside a training split."""
    names = {name.lower(): name for name in list_directory(root)[0]}
    splits = {word: DirectorySplit(word, root / names[word]) for word in TRAIN_NAMES + EVAL_NAMES if word in names}
    has_training = any(list_directory(splits[word].directory)[0] for word in TRAIN_NAMES if word in splits)
    return splits if has_training or names.keys() <= set(EVAL_NAMES) else {}


def skip_repeated_name(directory: Path) -> Path:
    """Extracting an archive often gives train/train/CLASS."""
    inner = directory / directory.name
    return inner if list_image_subdirectories(directory) == [inner] and not list_loose_images(directory) else directory


def _find_nested_splits(root: Path, class_directories: list[Path]) -> dict[str, DirectorySplit]:
    """Recognizes CLASS/train beside CLASS/test, where every image of every class is in such a subdirectory."""
    words = set()
    for directory in class_directories:
        subdirectories = list_image_subdirectories(directory)
        class_words = {parse_split_word(subdirectory.name) for subdirectory in subdirectories}
        has_inner_classes = any(
            len(list_image_subdirectories(path)) > 1 for path in subdirectories if None not in class_words
        )
        if not class_words or None in class_words or has_inner_classes or list_loose_images(directory):
            return {}
        words |= class_words
    if words.isdisjoint(TRAIN_NAMES) or words.isdisjoint(EVAL_NAMES):
        return {}
    return {word: DirectorySplit(word, root, nested_word=word) for word in TRAIN_NAMES + EVAL_NAMES if word in words}


def _check_no_splits(inner_names: dict[Path, list[str]]) -> None:
    """Refuses splits that `find_splits` did not recognize, beside the class directories or inside them."""
    for directory, names in inner_names.items():
        if len(inner_names) <= _MAX_SPLIT_COUNT and parse_split_word(directory.name):
            for sibling, sibling_names in inner_names.items():
                if sibling != directory and len(set(names).intersection(sibling_names)) > 1:
                    raise InputError(
                        f"{directory} and {sibling} look like splits with the classes {format_names(names)}. Name the "
                        "training split train, and the other one val or test"
                    )
        words = set(map(parse_split_word, names))
        if not words.isdisjoint(TRAIN_NAMES) and not words.isdisjoint(EVAL_NAMES):
            raise InputError(
                f"{directory} would be one class, but it holds the splits {format_names(names)}. If it is a dataset, "
                "give it as the data; otherwise arrange all images as train/CLASS and test/CLASS"
            )


def _check_no_unnamed_splits(inner_names: dict[Path, list[str]]) -> None:
    """Refuses a few directories with the same subdirectories, such as entrenamiento/cat beside prueba/cat.

    More directories than shared subdirectories are classes, unless one holds most images, as a training split does.
    """
    directories = [directory for directory, names in inner_names.items() if len(names) > 1]
    if len(directories) < 2 or len(inner_names) > _MAX_UNNAMED_SPLIT_COUNT:
        return
    name_counts = Counter(name for directory in directories for name in inner_names[directory])
    shared = sorted(name for name, count in name_counts.items() if count > 1)
    if len(shared) < 2:
        return
    sizes = [sum(1 for _ in list_images(directory.parent, directory.name)) for directory in directories]
    if len(shared) >= len(directories) or 2 * max(sizes) > sum(sizes):
        raise InputError(
            f"{format_names([directory.name for directory in directories])} in {directories[0].parent} share the "
            f"subdirectories {format_names(shared)}, so they could be splits or classes. If they are splits, rename "
            "them to train, val and test; if they are classes, pass --split-column none"
        )
