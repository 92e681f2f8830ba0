import copy
import json
import math
import random

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy

from benchmarks.workloads import Case, count_operator_calls, create_step
from tests.helpers import FIXTURES
from tests.reference import model as reference_model
from tests.reference.comparison import (
    compare_supernet,
    compute_relative_error,
    create_supernet_from_reference,
    rename_supernet_tensors,
    sample_space,
)
from timm_hdarts import use_backend
from timm_hdarts.genotype.schema import CELL_NAMES
from timm_hdarts.search.architect import SearchStep
from timm_hdarts.search.derivation.argmax import derive_genotype, format_collapse_warning, select_top_edges
from timm_hdarts.search.objective import compute_architecture_loss, compute_entropy
from timm_hdarts.search.space import PAPER_SPACE
from timm_hdarts.search.supernet import Alphas, Supernet
from timm_hdarts.search.validation import create_one_hot_weights, recalibrate_batch_norm
from timm_hdarts.training.distributed import DistributedContext

CPU = DistributedContext(torch.device("cpu"))
BACKENDS = ["fused", "portable"]


def create_batch(count=4, size=8, dtype=torch.float32):
    return torch.randn(count, 3, size, size).to(dtype), torch.randint(10, (count,))


def test_reference_reproduces_darts_authors_code():
    stored = load_file(FIXTURES / "supernet.safetensors")
    reference = reference_model.Network(5, 4).double()
    weights = {key.removeprefix("weights."): value for key, value in stored.items() if key.startswith("weights.")}
    assert weights.keys() == dict(reference.named_parameters()).keys()
    reference.load_state_dict(weights, strict=False)
    normal, reduce = stored["alphas_normal"].requires_grad_(), stored["alphas_reduce"].requires_grad_()
    alphas = torch.stack([normal, reduce, normal, reduce, normal])
    logits = reference(stored["input"], alphas)
    loss = cross_entropy(logits, stored["target"])
    loss.backward()

    actual = {"logits": logits, "loss": loss, "grad.alphas_normal": normal.grad, "grad.alphas_reduce": reduce.grad}
    actual["grad.stem.0.weight"] = reference.stem[0].weight.grad
    torch.testing.assert_close(actual, {key: stored[key] for key in actual}, rtol=1e-9, atol=1e-12)
    with safe_open(FIXTURES / "supernet.safetensors", "pt") as file:
        cells = {kind: [tuple(edge) for edge in json.loads(text)] for kind, text in file.metadata().items()}
    assert cells == {"normal": reference_model.derive(normal), "reduce": reference_model.derive(reduce)}
    for name, cell in derive_genotype(alphas).cells.items():
        assert cell.edges == cells[name.split("_")[1]]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("seed", range(4))
def test_backend_matches_reference(backend, seed):
    compare_supernet(seed, threads=1 + seed % 3 if backend == "fused" else 1, backend=backend)


@pytest.mark.parametrize("seed", range(8))
def test_backends_match_reference_on_random_space(seed):
    space = sample_space(random.Random(seed), node_count=8 if seed == 0 else None)
    compare_supernet(seed, backend=BACKENDS, space=space)


def compute_unrolled_grad(reference, alphas, training, validation, momenta, lr):
    """Autograd straight through one SGD step of the reference supernet."""
    alphas, weights = alphas.detach().clone().requires_grad_(), dict(reference.named_parameters())
    grads = torch.autograd.grad(
        cross_entropy(reference(training[0], alphas), training[1]), weights.values(), create_graph=True
    )
    stepped = {
        name: weight - lr * (0.9 * momenta[name] + grad + 3e-4 * weight)
        for (name, weight), grad in zip(weights.items(), grads, strict=True)
    }
    logits = torch.func.functional_call(reference, stepped, (validation[0], alphas))
    probabilities = alphas.softmax(-1)
    loss = cross_entropy(logits, validation[1]) + 0.5 * -(probabilities * probabilities.log()).sum() / 70
    return torch.autograd.grad(loss, alphas)[0]


def test_second_order_matches_unrolled_gradient():
    reference, alphas = reference_model.Network(5, 2).double(), Alphas()
    torch.nn.init.normal_(alphas.values)
    momenta = {name: 0.1 * torch.randn_like(weight) for name, weight in reference.named_parameters()}
    training, validation = create_batch(dtype=torch.float64), create_batch(dtype=torch.float64)

    def compute_grads(dtype, radius):
        supernet = create_supernet_from_reference(reference, 5, 2).to(dtype)
        step = SearchStep(supernet, copy.deepcopy(alphas).to(dtype), CPU, gamma=0.5, order=2)
        step.difference_radius = radius
        for name, momentum in rename_supernet_tensors(momenta).items():
            step.weight_optimizer.sgd.state[supernet.get_parameter(name)]["momentum_buffer"] = momentum.to(dtype)
        before = [weight.clone() for weight in supernet.parameters()]
        batches = [(images.to(dtype), labels) for images, labels in (training, validation)]
        gradient = step.compute_second_order_grad(*batches, lr=0.025)
        torch.testing.assert_close(list(supernet.parameters()), before, rtol=0, atol=0)
        return gradient, step.compute_first_order_grad(batches[1])

    expected = compute_unrolled_grad(reference, alphas.values.double(), training, validation, momenta, lr=0.025)
    second, first = compute_grads(torch.float64, radius=1e-8)  # small enough that no ReLU changes side
    assert compute_relative_error(second, expected) < 1e-4
    assert compute_relative_error(first, expected) > 0.1
    assert (
        compute_relative_error(compute_grads(torch.float32, 0.01)[0], compute_grads(torch.float64, 0.01)[0]) < 0.02
    )  # the fused kernels


def test_steps_match_reference_algorithm():
    reference, alphas = reference_model.Network(5, 2).double(), Alphas().double()
    supernet, expected_alphas = (
        create_supernet_from_reference(reference, 5, 2).double(),
        alphas.values.detach().clone().requires_grad_(),
    )
    step = SearchStep(supernet, alphas, CPU)
    sgd = torch.optim.SGD(reference.parameters(), 0.025, momentum=0.9, weight_decay=3e-4)
    adam = torch.optim.Adam([expected_alphas], 3e-4, betas=(0.5, 0.999), weight_decay=1e-3)
    for _ in range(3):
        training, validation = create_batch(dtype=torch.float64), create_batch(dtype=torch.float64)
        step(training, validation, 0.025)
        adam.zero_grad()
        mean_entropy = torch.distributions.Categorical(logits=expected_alphas).entropy().mean()
        (cross_entropy(reference(validation[0], expected_alphas), validation[1]) + mean_entropy).backward()
        adam.step()
        sgd.zero_grad()
        cross_entropy(reference(training[0], expected_alphas), training[1]).backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 5)
        sgd.step()
    torch.testing.assert_close(alphas.values, expected_alphas)
    torch.testing.assert_close(
        dict(supernet.named_parameters()), rename_supernet_tensors(dict(reference.named_parameters()))
    )


@pytest.mark.parametrize("changed", range(5))
def test_level_alphas_affect_only_their_cells(changed):
    supernet, alphas, calls = Supernet(8, 2), Alphas("level"), []
    for cell in supernet.cells:
        cell.register_forward_hook(lambda cell, inputs, output: calls.append((inputs, output)))
    images, genotype = create_batch()[0], derive_genotype(alphas())
    supernet(images, alphas().softmax(-1))
    alphas.values.data[changed] += torch.randn(14, 8)
    supernet(images, alphas().softmax(-1))

    differs = [
        not torch.equal(cell.forward(*inputs[:2], *new_inputs[2:]), output)
        for cell, (inputs, output), (new_inputs, _) in zip(supernet.cells, calls[:8], calls[8:], strict=True)
    ]
    assert differs == [kind == changed for kind in (0, 0, 1, 2, 2, 3, 4, 4)]
    cells = derive_genotype(alphas()).cells
    assert [name for name in CELL_NAMES if cells[name] != genotype.cells[name]] == [CELL_NAMES[changed]]


def test_shared_alphas_have_two_slices():
    alphas = Alphas("shared")
    assert alphas.values.shape == (2, 14, 8)
    assert torch.equal(alphas(), alphas.values[[0, 1, 0, 1, 0]])


@pytest.mark.parametrize("order", [1, 2])
def test_each_optimizer_updates_only_its_parameters(order):
    for arch_lr, lr in ((0.0, 0.1), (0.1, 0.0)):
        supernet, alphas = Supernet(5, 2), Alphas()
        before = alphas.values.clone(), supernet.classifier.weight.clone()
        SearchStep(supernet, alphas, CPU, order=order, arch_lr=arch_lr)(create_batch(), create_batch(), lr)
        assert torch.equal(alphas.values, before[0]) == (arch_lr == 0)
        assert torch.equal(supernet.classifier.weight, before[1]) == (lr == 0)


def test_entropy_of_known_distributions():
    alphas = torch.zeros(5, 14, 8)
    assert compute_entropy(alphas).item() == pytest.approx(math.log(8))
    alphas[0] = torch.tensor([8, 2, 1, 1, 1, 1, 1, 1]).log()  # 1/2, 1/8 and six times 1/16: 2.375 bits
    alphas[1, :, 3] = 1000  # certain: 0 bits
    expected = (2.375 + 0 + 3 * 3) / 5 * math.log(2)
    assert compute_entropy(alphas).item() == pytest.approx(expected)
    assert compute_architecture_loss(torch.tensor(2.0), compute_entropy(alphas), 10).item() == pytest.approx(
        2 + 10 * expected
    )


def test_derivation_ranks_by_probability():
    alphas = torch.zeros(5, 14, 8)
    alphas[0, 2, [0, 4]] = torch.tensor([9.0, 5.0])  # the largest raw alpha, but none takes its probability
    alphas[0, 3, 6] = 1
    alphas[0, 4, 3] = 2
    assert derive_genotype(alphas).cells["low_normal"].nodes[1] == (("skip_connect", 2), ("dil_conv_3x3", 1))


def test_derivation_matches_reference_on_random_alphas():
    for _ in range(30):
        alphas = 2 * torch.randn(5, 14, 8, dtype=torch.float64)
        assert [cell.edges for cell in derive_genotype(alphas).cells.values()] == list(
            map(reference_model.derive, alphas)
        )


def test_collapse_warning_names_normal_cells():
    alphas = torch.zeros(5, 14, 8)
    alphas[..., 4] = 1
    alphas[1, :, 1] = 2
    assert format_collapse_warning(derive_genotype(alphas)) is None
    alphas[4, :, 3] = 2
    assert format_collapse_warning(derive_genotype(alphas)).endswith("high_normal (8 of 8 edges)")


@pytest.mark.parametrize("backend", BACKENDS)
def test_derived_network_uses_recalibrated_statistics(backend):
    reference, choices, (images, _) = (
        reference_model.Network(5, 4),
        select_top_edges(PAPER_SPACE, torch.randn(5, 14, 8).numpy()),
        create_batch(6),
    )
    supernet, mixing = (
        create_supernet_from_reference(reference, 5, 4),
        create_one_hot_weights(PAPER_SPACE, choices, CPU.device),
    )
    assert mixing.sum() == 40
    one_hot_alphas = torch.where(mixing == 1, 0.0, -1e9)
    one_hot_alphas[..., 0] = -1e4  # an edge that is not kept goes to none
    for layer in reference.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    reference(images, one_hot_alphas)

    before = copy.deepcopy(supernet.state_dict())
    with (
        use_backend(backend, strict=True),
        recalibrate_batch_norm(supernet, [images, images], mixing, frozenset(choices)),
    ):
        logits = supernet(images, mixing, frozenset(choices))
    assert compute_relative_error(logits, reference.eval()(images, one_hot_alphas)) < 1e-4
    torch.testing.assert_close(supernet.state_dict(), before, rtol=0, atol=0)


def test_portable_step_makes_a_fifth_of_reference_operator_calls():
    actual, baseline = (
        count_operator_calls(Case("search", setting, batch=2, size=8)) for setting in ("hdarts", "stock")
    )
    assert actual <= baseline / 5


@pytest.mark.parametrize(("work", "order"), [("search", 1), ("search", 2), ("train", 1)])
def test_step_never_reads_from_device(work, order):
    step = create_step(Case(work, "hdarts", batch=2, size=8, depth=5, channels=2, order=order, device="meta"))
    assert step().shape == (2,)  # meta tensors hold no values, so reading one would raise
