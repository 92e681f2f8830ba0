import copy
import json
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import PUBLISHED
from tests.reference.comparison import sample_genotype
from timm_hdarts import Genotype, GenotypeError, load_genotype
from timm_hdarts.genotype.loading import parse_genotype
from timm_hdarts.models.architecture import decode_architecture, encode_architecture

DARTS = load_genotype("darts_v2")
NORMAL, REDUCE = ([tuple(edge) for edge in PUBLISHED["darts_v2"][kind]] for kind in ("normal", "reduce"))
TEXT = f"Genotype(normal={NORMAL}, normal_concat=range(2, 6), reduce={REDUCE}, reduce_concat=[2, 3, 4, 5])"
NESTED = [[edges[index : index + 2] for index in range(0, 8, 2)] for edges in (NORMAL, REDUCE)]
JSON = DARTS.to_json()


def edit_genotype(path, value):
    data = target = copy.deepcopy(DARTS.to_dict())
    for key in path[:-1]:
        target = target[key]
    if value is ...:
        del target[path[-1]]
    else:
        target[path[-1]] = value
    return data


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("cells", "mid_normal", "nodes", 1, 0, 0), "conv", "cell mid_normal, node 3, edge 1: 'conv'.*sep_conv_3x3"),
        (("cells", "low_reduce", "nodes", 0, 1, 0), "none", "cell low_reduce, node 2, edge 2: 'none'.*max_pool_3x3"),
        (("cells", "high_normal", "nodes", 1, 1, 1), 3, "high_normal, node 3, edge 2: input 3.*choose from 0, 1, 2$"),
        (("cells", "high_normal", "nodes", 1, 1, 1), True, "input True"),
        (("cells", "high_normal", "nodes", 1, 1, 1), -1, "input -1"),
        (("cells", "high_normal", "nodes", 1), [], "node 3 has 0 edges"),
        (("cells", "high_normal", "nodes", 1), [["skip_connect", 0]] * 33, "node 3 has 33 edges"),
        (("cells", "mid_reduce"), ..., "lacks the cell mid_reduce; the cells are low_normal"),
        (("cells", "low_normal", "concat"), [2, 6], "low_normal: concat.*2, 3, 4, 5"),
        (("cells", "low_normal", "concat"), [2, 2], "different nodes"),
        (("cells", "low_normal", "nodes"), [[["skip_connect", 0]] * 2] * 17, "from 1 to 16"),
        (("format",), 2, "format 2.*newer timm_hdarts"),
        (("provenence",), {}, "unknown key 'provenence'"),
    ],
)
def test_error_names_location_and_choices(path, value, message):
    with pytest.raises(GenotypeError, match=message):
        load_genotype(edit_genotype(path, value))


def test_random_genotypes_round_trip():
    for seed in range(50):
        genotype = sample_genotype(random.Random(seed))
        assert load_genotype(genotype.to_json()) == genotype
        assert json.loads(genotype.to_json())["cells"] == genotype.to_dict()["cells"]
        assert decode_architecture(torch.tensor(encode_architecture(genotype, 9)).byte()) == (genotype, 9)


@pytest.mark.parametrize("text", [JSON, TEXT], ids=["json", "text"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_endings(text, encoding, newline, tmp_path):
    file = tmp_path / "génotype.txt"
    file.write_bytes(f"\n{text.replace('Liu', 'Lié')} \n\n".replace("\n", newline).encode(encoding))
    assert load_genotype(file) == load_genotype(str(file)) == DARTS


@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        f"10/21 03:12:44 PM genotype = {TEXT}\n10/21 03:12:45 PM train 000 2.3e+00",
        f"Genotype = namedtuple('Genotype', 'normal normal_concat reduce reduce_concat')\nDARTS_V2 = {TEXT}",
        f"Genotype(normal={NESTED[0]}, normal_concat=range(2, 6), reduce={NESTED[1]}, reduce_concat=range(2, 6))",
        f"gt.Genotype(\n  {NORMAL},  # normal (found in run 1\n  list(range(2, 6)),\n  {REDUCE},\n  (2, 3, 4, 5),\n)",
        TEXT.replace("'", "\u2019").replace(" ", "\u00a0"),
        f"{TEXT}\n{TEXT}",
    ],
)
def test_darts_text(text):
    assert load_genotype(text) == DARTS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{TEXT}\n{TEXT.replace('max_pool', 'avg_pool')}", "2 genotypes that are not all equal"),
        (TEXT[:-30], "truncated"),
        (TEXT.replace("reduce_concat", "concat"), "exactly these fields"),
        (TEXT.replace("range(2, 6)", "range(2, 10**12)", 1), "only lists"),
        (TEXT.replace("range(2, 6)", f"range(2, {10**30})", 1), "concat"),
        ("Genotype(" + "[" * 10_000, "nests"),
        ("Genotype(" + "-" * 19_000 + "1)", "not well formed"),
        ("[" * 500_000, "nest at most"),
        (json.dumps(DARTS.to_dict() | {"provenance": {"a": json.loads("[" * 40 + "]" * 40)}}), "nest at most"),
        (" " * 1_000_001, "at most 1,000,000 bytes"),
        (JSON.replace("mid_normal", "low_normal"), "'low_normal' appears 2 times"),
        ("", "neither a JSON genotype .* it is empty"),
        (f"```json\n{JSON}```", "line 1 .* near '```json"),
    ],
    ids=range(13),
)
def test_ambiguous_or_oversized_text_is_refused(text, message):
    with pytest.raises(GenotypeError, match=message):
        parse_genotype(text)


def test_text_is_never_evaluated(tmp_path):
    with pytest.raises(GenotypeError, match="only lists"):
        load_genotype(TEXT.replace("range(2, 6)", f"open({str(tmp_path / 'made')!r}, 'w')"))
    assert not list(tmp_path.iterdir())


def test_unknown_name_lists_builtin_names():
    with pytest.raises(GenotypeError, match=r"darts_v3.*darts_v1, darts_v2"):
        load_genotype("darts_v3")


def parses_or_is_refused(parse, value):
    try:
        return isinstance(parse(value), Genotype)
    except GenotypeError as error:
        return bool(str(error))


PIECES = st.sampled_from([*"()[]{},:=*#'\"\\\n\0-.", "None", "range(", "1e999", "lambda", "Genotype(", "9" * 5000])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=6,
)


@given(
    st.sampled_from([JSON, TEXT]),
    st.lists(st.tuples(st.floats(0, 1), st.integers(0, 20), PIECES | st.text(max_size=3)), max_size=4),
)
def test_mutated_text_raises_only_genotype_error(text, edits):
    for position, removed, inserted in edits:
        start = int(position * len(text))
        text = text[:start] + inserted + text[start + removed :]
    assert parses_or_is_refused(load_genotype, text)


EDGE = ("cells", "mid_reduce", "nodes", 2, 1)
PATHS = [("format",), ("provenance",), ("cells", "low_normal", "concat", 0), (*EDGE, 0), (*EDGE, 1)]


@given(st.sampled_from(PATHS), st.integers(1, 6), VALUES)
def test_arbitrary_value_raises_only_genotype_error(path, length, value):
    data = edit_genotype(path[:length], value)
    assert parses_or_is_refused(load_genotype, data)
    cell = data["cells"].get("mid_reduce") if isinstance(data["cells"], dict) else value
    nodes = cell.get("nodes") if isinstance(cell, dict) else value
    assert parses_or_is_refused(parse_genotype, f"Genotype({nodes!r}, {value!r}, {REDUCE}, [2])")
