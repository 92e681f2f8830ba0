"""The formats of other packages, and selection from a file with several genotypes."""

import json
import random
from collections import namedtuple

import pytest
import timm
from hypothesis import given
from hypothesis import strategies as st

from tests.genotype.test_genotype import DARTS, NESTED, NORMAL, PIECES, REDUCE, TEXT, VALUES, parses_or_is_refused
from tests.models.variable_genotypes import sample_variable_cell, sample_variable_genotype
from timm_hdarts import Genotype, GenotypeError, load_genotype
from timm_hdarts.genotype.darts_text import format_darts_text
from timm_hdarts.genotype.loading import load_builtin_genotypes
from timm_hdarts.genotype.schema import CELL_NAMES

OTHER_TEXT = TEXT.replace("max_pool", "avg_pool").replace("dil_conv", "sep_conv")
OTHER = load_genotype(OTHER_TEXT)
CONCAT = [2, 3, 4, 5]
NNI_NAMES = {"max_pool_3x3": "maxpool", "skip_connect": "skipconnect", "sep_conv_3x3": "sepconv3x3"}
NNI_NAMES["dil_conv_3x3"] = "dilconv3x3"
NNI_INDICES = {"max_pool_3x3": 0, "skip_connect": 2, "sep_conv_3x3": 3, "dil_conv_3x3": 5}


def format_call(normal, reduce=REDUCE, concat=CONCAT, extra=""):
    return f"Genotype(normal={normal}, normal_concat={concat}, reduce={reduce}, reduce_concat={CONCAT}{extra})"


def create_triples(edges):
    return [(operation, 2 + index // 2, source) for index, (operation, source) in enumerate(edges)]


def create_nni_example_export(encode_operation=NNI_NAMES.get, encode_input=lambda key, source: key):
    data = {}
    for kind, nodes in zip(("normal", "reduce"), NESTED, strict=True):
        for state, node in enumerate(nodes, start=2):
            keys = [f"{kind}_n{state}_p{source}" for source in range(state)]
            data |= dict.fromkeys(keys, "avgpool") | {keys[source]: encode_operation(name) for name, source in node}
            data[f"{kind}_n{state}_switch"] = [encode_input(keys[source], source) for _, source in node]
    return data


def create_nni_hub_export(encode_input=int):
    data = {"width": 16, "depth": 8}
    for kind, edges in (("normal", NORMAL), ("reduce", REDUCE)):
        for index, (operation, source) in enumerate(edges):
            suffix = f"{2 + index // 2}_{index % 2}"
            data |= {f"{kind}/op_{suffix}": operation, f"{kind}/input_{suffix}": encode_input(source)}
    return data


FORMATS = {
    "extra_fields": format_call(tuple(map(tuple, NESTED[0])), extra=", connectN=None, connects=None"),
    "extra_positional_fields": f"Genotype({NORMAL}, {CONCAT}, {REDUCE}, {CONCAT}, None, None)",
    "triples": format_call(create_triples(NORMAL), create_triples(REDUCE)),
    "edge_weights": format_call([[(*edge, 0.25) for edge in node] for node in NESTED[0]]),
    "numpy_2": TEXT.replace("('dil_conv_3x3', 2)", "(np.str_('dil_conv_3x3'), np.int64(2))"),
    "fields_as_json": json.dumps(
        {"normal": NORMAL, "normal_concat": CONCAT, "reduce": REDUCE, "reduce_concat": CONCAT}
    ),
    "levels": json.dumps(dict.fromkeys("012", TEXT)),
    "nni_names": json.dumps(create_nni_example_export()),
    "nni_indices": json.dumps(create_nni_example_export(NNI_INDICES.get, lambda key, source: source)),
    "nni_masks": json.dumps(create_nni_example_export(lambda name: [i == NNI_INDICES[name] for i in range(7)])),
    "nni_hub": json.dumps(create_nni_hub_export()),
    "nni_hub_as_python": repr(create_nni_hub_export(lambda source: [source])),
    "line_comment": f"  # OLD = {OTHER_TEXT}\nNEW = {TEXT}",
    "multiline_comment": f"# OLD = {OTHER_TEXT}".replace(" reduce", "\n# reduce") + f"\nNEW = {TEXT}",
    "trailing_comment": f"NEW = {TEXT}  # was {OTHER_TEXT}",
    "block_comment": f"NEW = {TEXT}\n'''\nNEW = {OTHER_TEXT}\n'''\n",
    "only_comment": f"# {TEXT}",
    "string_value": f'text = """\n{TEXT}\n"""\n"""{OTHER_TEXT}"""',
    "class_and_function": f"class Genotype(NamedTuple):\n    normal: list\n\nNEW = {TEXT}\n\n"
    "def convert(x):\n    return Genotype(normal=x['normal'], reduce=x['reduce'])\nNAMES = ['a', 'b']",
    "json_lines": f'{{"epoch": 0, "genotype": "{TEXT}"}}\n{{"epoch": 1, "genotype": "{TEXT}"}}',
    "call_in_provenance": Genotype(DARTS.cells, {"parent": OTHER_TEXT}).to_json(),
}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_format_loads(name, newline, tmp_path):
    (tmp_path / "file").write_text(FORMATS[name], newline=newline)
    assert load_genotype(tmp_path / "file") == load_genotype(f"{tmp_path}/file:last") == DARTS


def test_each_level_keeps_its_cells():
    genotype = load_genotype(json.dumps({"2": TEXT, "1": OTHER_TEXT, "0": TEXT}))
    assert [name for name in CELL_NAMES if genotype.cells[name] != DARTS.cells[name]] == ["mid_normal", "mid_reduce"]


def test_triples_remove_nodes_without_edges():
    triples = [("sep_conv_3x3", 2, 0), ("max_pool_3x3", 5, 4), ("skip_connect", 5, 3), ("dil_conv_3x3", 4, 2)]
    cell = load_genotype(format_call(triples)).cells["low_normal"]
    assert (str(cell), cell.concat) == ("sep_conv_3x3(0); dil_conv_3x3(2); max_pool_3x3(3)", (2, 3, 4))


def test_none_edges_are_removed():
    cell = load_genotype(format_call([("none", 0), *NORMAL[1:]])).cells["low_normal"]
    assert cell.nodes == ((NORMAL[1],), *DARTS.cells["low_normal"].nodes[1:])


SOURCE_FILE = f"""
Genotype = namedtuple('Genotype', 'normal normal_concat reduce reduce_concat')
UNSUPPORTED = {TEXT.replace("sep_conv_3x3", "conv_3x1_1x3")}
plain = {OTHER_TEXT}
plain = {TEXT}
continued = \\
    {OTHER_TEXT}
annotated: gt.Genotype = gt.{TEXT}
table = {{'first-key': {OTHER_TEXT}, 'alias_key': plain}}
table["item"] = "{TEXT}"
ALIAS = continued  # the default
"""


@pytest.mark.parametrize(
    ("selectors", "expected"),
    [("plain annotated alias_key item last 2", DARTS), ("continued first-key ALIAS 1", OTHER)],
)
def test_selectors(selectors, expected, tmp_path):
    (tmp_path / "a:Genotype(1).py").write_text(SOURCE_FILE)
    for selector in selectors.split():
        assert load_genotype(f"{tmp_path}/a:Genotype(1).py:{selector}") == expected, selector


def test_selection_errors_list_names(tmp_path):
    (tmp_path / "genotypes.py").write_text(SOURCE_FILE)
    for suffix in ("", ":missing", ":7"):
        with pytest.raises(GenotypeError, match=r"FILE:last.*0 to 6.*UNSUPPORTED, plain, continued, annotated"):
            load_genotype(f"{tmp_path}/genotypes.py{suffix}")
    with pytest.raises(GenotypeError, match="'conv_3x1_1x3' is not an operation"):
        load_genotype(f"{tmp_path}/genotypes.py:UNSUPPORTED")
    (tmp_path / "one.json").write_text(DARTS.to_json())
    with pytest.raises(GenotypeError, match="no 'NAME' to select"):
        load_genotype(f"{tmp_path}/one.json:NAME")


def test_long_search_log(tmp_path):
    epoch = f"10/21 03:12:44 PM genotype = {OTHER_TEXT}\n" + "10/21 03:12:45 PM train 000 2.3e+00 9.3 51.5\n" * 500
    (tmp_path / "log.txt").write_text(epoch * 50 + f"10/22 01:00:00 AM | Best Genotype = {TEXT}\n")
    assert timm.create_model("hdarts_cifar", genotype=f"{tmp_path}/log.txt:last", depth=5).genotype == DARTS
    (tmp_path / "log.txt").write_text(epoch + TEXT[:-50])
    assert load_genotype(f"{tmp_path}/log.txt:0") == OTHER
    with pytest.raises(GenotypeError, match="truncated"):
        load_genotype(f"{tmp_path}/log.txt:last")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (format_call(NORMAL, extra=", connects=[1]"), "sets 'connects'"),
        (format_call(NORMAL, extra=f", reduce={REDUCE}"), "repeat"),
        (format_call(NORMAL[:-1]), "flat list of 7 edges"),
        (format_call([("none", 0), ("none", 1), *NORMAL[2:]]), "node 2, edge 1: 'none'"),
        (format_call([("skip_connect", 0, 2)]), r"\(operation, node, input\)"),
        (f"A = {TEXT}\nB = Genotype(normal=CELL, reduce=CELL)", "one of A, B"),
        (json.dumps(dict.fromkeys("012", TEXT) | {"1": TEXT[:-9]}), "level 1: .*truncated"),
        (json.dumps(dict.fromkeys("0123", TEXT)), "keys 0, 1 and 2"),
        (json.dumps(create_nni_example_export() | {"normal_n2_p0": []}), r"normal_n2_p0 is \[\]"),
        (json.dumps(create_nni_example_export() | {"normal_n7_p0": 0}), "lacks the key normal_n6_switch"),
        (json.dumps(create_nni_hub_export() | {"normal/op_6_0": "skip_connect"}), "which nodes are concatenated"),
        ("Genotype()" * 10_001, "at most 10,000 genotypes"),
    ],
    ids=range(12),
)
def test_ambiguous_input_is_refused(text, message):
    with pytest.raises(GenotypeError, match=message):
        load_genotype(text)


def test_darts_namedtuple_loads_and_equals_darts_text():
    darts_type = namedtuple("Genotype", "normal normal_concat reduce reduce_concat")
    assert load_genotype(darts_type(NORMAL, range(2, 6), REDUCE, CONCAT)) == DARTS
    assert format_darts_text(DARTS) == repr(darts_type(NORMAL, CONCAT, REDUCE, CONCAT))


def test_darts_text_round_trips():
    genotypes = list(load_builtin_genotypes().values())
    for rng in map(random.Random, range(20)):
        cells = [sample_variable_cell(rng, max_nodes=16) for _ in range(2)]
        genotypes += [sample_variable_genotype(rng), Genotype(dict(zip(CELL_NAMES, cells * 3, strict=False)))]
    for genotype in genotypes:
        assert load_genotype(format_darts_text(genotype)) == genotype


@given(st.sampled_from([*FORMATS.values(), SOURCE_FILE]), st.floats(0, 1), st.integers(0, 20), PIECES)
def test_mutated_format_raises_only_genotype_error(text, position, removed_count, inserted):
    start = int(position * len(text))
    assert parses_or_is_refused(load_genotype, text[:start] + inserted + text[start + removed_count :])


@given(st.sampled_from(["normal_n3_p0", "normal_n3_switch", "normal/op_2_0", "normal/input_2_0"]), VALUES)
def test_arbitrary_nni_value_raises_only_genotype_error(key, value):
    data = create_nni_hub_export() if "/" in key else create_nni_example_export()
    assert parses_or_is_refused(load_genotype, data | {key: value})
