"""Networks whose nodes have other than two edges."""

import random

import pytest
import torch

from tests.backends.test_networks import assert_grads_match_portable
from tests.models.variable_genotypes import sample_variable_genotype
from timm_hdarts import HdartsNet, WeightsError, load_genotype
from timm_hdarts.models.architecture import decode_architecture, encode_architecture
from timm_hdarts.reporting.cells import render_cells


def test_cell_sums_the_edges_of_each_node():
    genotype = sample_variable_genotype(random.Random(0))
    cell_genotype, cell = genotype.cells["low_normal"], HdartsNet(genotype, depth=5, channels=2).cells[0]
    assert {1, 3} <= set(map(len, cell_genotype.nodes))
    s0, s1 = torch.randn(2, 2, 6, 5, 5)
    states, operations = [cell.preprocess0(s0), cell.preprocess1(s1)], iter(cell.edges)
    for node in cell_genotype.nodes:
        states.append(sum(next(operations)(states[source]) for _, source in node))
    torch.testing.assert_close(cell(s0, s1), torch.cat([states[state] for state in cell_genotype.concat], dim=1))


@pytest.mark.parametrize("seed", range(3))
def test_fused_backend_matches_portable(seed):
    genotype = sample_variable_genotype(random.Random(seed), max_nodes=4)
    assert_grads_match_portable(HdartsNet(genotype, depth=5, channels=4, drop_path_rate=0.2 * (seed % 2)))


def test_json_and_wiring_round_trip():
    for seed in range(50):
        genotype = sample_variable_genotype(random.Random(seed), max_nodes=16)
        assert load_genotype(genotype.to_json()) == genotype
        assert decode_architecture(torch.tensor(encode_architecture(genotype, 200)).byte()) == (genotype, 200)


def test_weights_of_other_encoding_are_refused():
    model = HdartsNet(sample_variable_genotype(random.Random(0)), depth=5, channels=2)
    with pytest.raises(WeightsError, match="genotype='darts_v2'"):
        model.load_state_dict(HdartsNet("darts_v2", depth=5, channels=2).state_dict())
    with pytest.raises(WeightsError, match="unreadable"):
        decode_architecture(model.wiring[:-1])


def test_drawing_labels_every_edge():
    genotype = sample_variable_genotype(random.Random(1), max_nodes=4)
    drawing = render_cells(genotype).decode()
    for operation in ("sep_conv_7x7", "conv_7x1_1x7", "skip_connect"):
        assert drawing.count(operation) == sum(cell.count(operation) for cell in genotype.cells.values())
