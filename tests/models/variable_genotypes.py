"""Random genotypes whose nodes have any number of edges."""

from timm_hdarts.genotype.schema import CELL_NAMES, OPERATIONS, CellGenotype, Edge, Genotype


def sample_variable_cell(rng, max_nodes):
    states = range(2, 2 + rng.randint(1, max_nodes))
    nodes = tuple(
        tuple(Edge(rng.choice(OPERATIONS), rng.randrange(state)) for _ in range(rng.choice([1, 1, 2, 3, 5])))
        for state in states
    )
    return CellGenotype(nodes, tuple(rng.sample(states, rng.randint(1, len(states)))))


def sample_variable_genotype(rng, max_nodes=8):
    return Genotype({name: sample_variable_cell(rng, max_nodes) for name in CELL_NAMES})
