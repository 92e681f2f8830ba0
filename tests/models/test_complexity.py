import random

import pytest
import timm
import torch

from tests.models.variable_genotypes import sample_variable_genotype
from timm_hdarts import HdartsNet, InputError, load_genotype
from timm_hdarts.genotype.schema import CellGenotype, Edge, Genotype
from timm_hdarts.models.complexity import ModelComplexity, compute_complexity, compute_network_complexity
from timm_hdarts.models.fvcore_count import count_mult_adds_with_fvcore


def count_with_fvcore(model, input_size):
    return ModelComplexity(sum(map(torch.numel, model.parameters())), count_mult_adds_with_fvcore(model, input_size))


def connect_unused_states(genotype):
    """fvcore does not count the layers that do not affect the output, although they run."""
    cells = {}
    for name, cell in genotype.cells.items():
        first_node = (*cell.nodes[0], Edge("skip_connect", 0), Edge("conv_7x1_1x7", 1))
        cells[name] = CellGenotype((first_node, *cell.nodes[1:]), tuple(range(2, len(cell.nodes) + 2)))
    return Genotype(cells)


@pytest.mark.parametrize("seed", range(4))
def test_network_complexity_matches_fvcore(seed):
    rng = random.Random(seed)
    genotype, img_size = connect_unused_states(sample_variable_genotype(rng, max_nodes=3)), rng.randint(5, 70)
    arguments = {"stem": ("cifar", "imagenet")[seed % 2], "depth": rng.randint(5, 7), "channels": 2 * rng.randint(1, 4)}
    arguments |= {"num_classes": 3 * seed, "in_chans": rng.randint(1, 4)}
    arguments |= {"stem_channels": rng.randint(2, 9), "squeeze_excite": True} if seed > 1 else {}
    model, input_size = HdartsNet(genotype, **arguments), (arguments["in_chans"], img_size, img_size)
    expected = count_with_fvcore(model, input_size)
    assert compute_network_complexity(genotype, img_size=img_size, **arguments) == expected
    assert compute_complexity(model, input_size) == expected


def test_network_complexity_rejects_empty_image():
    with pytest.raises(InputError, match="img_size"):
        compute_network_complexity(load_genotype("snas"), "cifar", 5, 4, img_size=0, num_classes=2)


@pytest.mark.parametrize("fused_attention", [True, False])
def test_transformer_mult_adds_include_attention(fused_attention):
    width, token_count, depth = 24, 5, 2
    model = timm.create_model("vit_tiny_patch16_224", img_size=32, embed_dim=width, depth=depth, num_classes=7)
    for block in model.blocks:
        block.attn.fused_attn = fused_attention
    block_mult_adds = 12 * token_count * width**2 + 2 * token_count**2 * width
    expected = 3 * 32 * 32 * width + depth * block_mult_adds + 7 * width
    assert compute_complexity(model, (3, 32, 32)).mult_adds == expected
