"""The text that `hdarts eval` prints."""

from itertools import islice

from timm_hdarts.reporting.error_analysis import Accuracy

MAX_PRINTED_CLASSES = 20
_MAX_NAME_LENGTH = 24
_CONFUSION_COUNT = 2


def format_accuracy(accuracy: Accuracy) -> str:
    """Returns a summary line, the confidence interval, and a table of the classes with the lowest accuracy."""
    classes, (lower, upper) = accuracy.rank_classes(), accuracy.top1_interval
    printed = classes[:MAX_PRINTED_CLASSES]
    width = max(len("class"), *(len(_format_name(entry.name)) for entry in printed))
    lines = [
        accuracy.format_summary(),
        f"95% interval of top-1: {lower:.2f}% to {upper:.2f}%. Mean over classes: "
        f"{accuracy.compute_balanced_top1():.2f}%.",
        "",
        f"{'class':<{width}}   images   top-1  most often mistaken for",
    ]
    for entry in printed:
        confusions = islice(entry.confusions.items(), _CONFUSION_COUNT)
        text = ", ".join(f"{_format_name(name)} ({count:,})" for name, count in confusions)
        lines.append(f"{_format_name(entry.name):<{width}} {entry.images:>8,} {entry.top1:>6.1f}%  {text}".rstrip())
    if len(classes) > len(printed):
        lines.append(f"These are the {len(printed)} least accurate of {len(classes):,} classes; --json lists all.")
    return "\n".join(lines)


def _format_name(name: str) -> str:
    name = name if name.isprintable() else repr(name)  # a terminal would interpret control characters
    half_length = _MAX_NAME_LENGTH // 2
    return name if len(name) <= _MAX_NAME_LENGTH else f"{name[: half_length - 3]}...{name[-half_length:]}"
