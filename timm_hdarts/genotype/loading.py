"""Loads a `Genotype` from a built-in name, a file, text or a dict."""

import functools
import json
import os
import re
import reprlib
from collections import Counter
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from timm_hdarts.errors import GenotypeError
from timm_hdarts.genotype.darts_text import read_darts_fields, read_levels
from timm_hdarts.genotype.literals import parse_expression, read_literal
from timm_hdarts.genotype.nni import is_nni_export, read_nni_export
from timm_hdarts.genotype.schema import Genotype
from timm_hdarts.genotype.selection import CALL_START, select_genotype

GenotypeSource = Genotype | Mapping[str, Any] | tuple[Any, ...] | str | os.PathLike[str]

DEFAULT_GENOTYPE = "hdarts"
MAX_BYTES = 1_000_000  # for JSON
MAX_TEXT_BYTES = 32_000_000
MAX_NESTING = 32


@functools.cache
def load_builtin_genotypes() -> dict[str, Genotype]:
    files = sorted(resources.files("timm_hdarts.genotypes").iterdir(), key=lambda file: file.name)
    return {
        file.name.removesuffix(".json"): parse_genotype(file.read_text("utf-8-sig"))
        for file in files
        if file.name.endswith(".json") and not file.name.startswith(".")
    }


def load_genotype(source: GenotypeSource) -> Genotype:
    """Returns the genotype that `source` names or contains.

    Args:
        source: A built-in name, a file, a search's run directory, JSON or DARTS text, a dict, DARTS's namedtuple or a
            `Genotype`. `FILE:NAME`, `FILE:last` and `FILE:INDEX` select from a file that holds several genotypes.

    Raises:
        GenotypeError: If it cannot be found or is malformed.
    """
    if isinstance(source, Genotype):
        return source
    if not isinstance(source, str | os.PathLike):
        return _read_mapping(source._asdict() if hasattr(source, "_asdict") else source)
    if isinstance(source, str) and source in load_builtin_genotypes():
        return load_builtin_genotypes()[source]
    return parse_genotype(str(source)) if is_genotype_text(source) else _read_file(Path(source))


def is_genotype_text(source: str | os.PathLike[str]) -> bool:
    """Returns whether `source` is JSON or DARTS text, as opposed to a name or a path."""
    if not isinstance(source, str) or not (source.lstrip().startswith("{") or CALL_START.search(source)):
        return False
    return not any(map(os.path.exists, (source, source.rpartition(":")[0])))  # Path.exists raises on long text


def split_selector(path: Path) -> tuple[Path, str | None]:
    """Splits `FILE:SELECTOR`, unless `path` itself exists, and expands `~`."""
    path = path.expanduser()
    file_name, _, selector = str(path).rpartition(":")
    if not path.exists() and Path(file_name).name and Path(file_name).exists():
        return Path(file_name), selector
    return path, None


def parse_genotype(text: str, selector: str | None = None) -> Genotype:
    """Returns the genotype in `text`, in any supported format.

    Args:
        text: JSON, a Python dict, or any text with `Genotype(...)` calls.
        selector: A name, "last" or an index, if `text` holds several genotypes.
    """
    if CALL_START.search(text) and not _is_single_json_genotype(text):
        return select_genotype(text, selector)
    if len(text) > MAX_BYTES:
        raise GenotypeError(f"found no Genotype(...) text, and JSON may be at most {MAX_BYTES:,} bytes long")
    if re.match(r"\s*\{\s*'", text):
        genotype = _read_mapping(read_literal(parse_expression(text.strip(), "the dict"), "the dict"))
    else:
        genotype = _read_mapping(_parse_json(text))
    if selector not in (None, "last"):
        raise GenotypeError(f"it holds one genotype, so there is no {reprlib.repr(selector)} to select")
    return genotype


def _is_single_json_genotype(text: str) -> bool:
    """Returns whether the calls in `text` are strings in a provenance, or the levels of one genotype."""
    return text.lstrip().startswith("{") and bool(re.search(r"""['"](?:cells['"]\s*:|0['"]\s*:\s*['"])""", text))


def _read_mapping(data: Any) -> Genotype:
    if isinstance(data, Mapping) and data and "format" not in data and "cells" not in data:
        if is_nni_export(data):
            return read_nni_export(data)
        if "normal" in data:
            return read_darts_fields(data)
        if all(isinstance(value, str) and CALL_START.search(value) for value in data.values()):
            return read_levels({str(key): value for key, value in data.items()})
    return Genotype.from_dict(data)


def _parse_json(text: str) -> Any:
    nesting_error = GenotypeError(f"a genotype may nest at most {MAX_NESTING} levels deep")
    try:
        data = json.loads(text.strip(), object_pairs_hook=_reject_duplicate_keys)
    except RecursionError:
        raise nesting_error from None
    except json.JSONDecodeError as error:
        excerpt = error.doc[max(0, error.pos - 20) : error.pos + 20]
        reason = f"{error}, near {excerpt!r}" if excerpt else "it is empty"
        raise GenotypeError(f"neither a JSON genotype nor Genotype(...) text: {reason}") from None
    except ValueError as error:
        raise GenotypeError(f"the JSON is not valid: {error}") from None
    if _exceeds_depth(data, MAX_NESTING):
        raise nesting_error
    return data


def _read_file(path: Path) -> Genotype:
    try:
        path, selector = split_selector(path)
        path = path / "genotype.json" if path.is_dir() else path
        with path.open("rb") as file:
            content = file.read(MAX_TEXT_BYTES + 1)
    except (OSError, ValueError, RuntimeError) as error:
        raise GenotypeError(
            f"cannot read the genotype {str(path)[:300]!r}: {getattr(error, 'strerror', error)}. Give a genotype "
            f"file, Genotype(...) text or one of {', '.join(load_builtin_genotypes())}"
        ) from None
    try:
        if len(content) > MAX_TEXT_BYTES:
            raise GenotypeError(f"a genotype file may be at most {MAX_TEXT_BYTES:,} bytes long")
        return parse_genotype(content.decode(json.detect_encoding(content), errors="replace"), selector)
    except GenotypeError as error:
        raise GenotypeError(f"{path}: {error}") from None


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {reprlib.repr(key)} appears {count} times")
    return dict(pairs)


def _exceeds_depth(data: object, limit: int) -> bool:
    if not isinstance(data, dict | list):
        return False
    children = data.values() if isinstance(data, dict) else data
    return limit == 0 or any(_exceeds_depth(child, limit - 1) for child in children)
