"""The steps that the benchmarks time. `python -m benchmarks.workloads JSON [--wait]` times one."""

import json
import resource
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import timm
import torch
from timm.utils import reparameterize_model
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.runtimes import RUNTIMES, create_runtime_step
from tests.reference import model as reference_model
from timm_hdarts import load_genotype, use_backend
from timm_hdarts.backends.runtime.cuda_graph import CudaGraphRunner
from timm_hdarts.search.architect import SearchStep
from timm_hdarts.search.supernet import Alphas, Supernet
from timm_hdarts.training.config import autocast
from timm_hdarts.training.distributed import DistributedContext
from timm_hdarts.training.recipes import RECIPES
from timm_hdarts.training.step import TrainingStep

GENOTYPE = "darts_v2"
LR = 0.025
REPLAYED = ("replayed", "compiled", "compiled whole")  # the baselines that run as one CUDA graph on a GPU
GPU_STEPS_PER_SAMPLE = 4
READY_MESSAGE = "compiled; waiting for standard input"
Step = Callable[[], object]


@dataclass(frozen=True)
class Case:
    """`setting` is hdarts, stock, tuned, a key of `RUNTIMES` or one of `REPLAYED`, as docs/speed.md describes them."""

    work: str  # search, train or infer
    setting: str
    batch: int = 64
    size: int = 32
    depth: int = 8
    channels: int = 16
    order: int = 1
    stem: str = "cifar"
    genotype: str = GENOTYPE
    precision: Any = "fp32"
    device: str = "cpu"

    @property
    def memory_format(self) -> torch.memory_format:
        return torch.contiguous_format if self.setting == "stock" else torch.channels_last

    def create_batch(self) -> tuple[Tensor, Tensor]:
        images = torch.randn(self.batch, 3, self.size, self.size, device=self.device)
        return images.contiguous(memory_format=self.memory_format), torch.randint(10, (self.batch,), device=self.device)

    def autocast(self) -> Any:
        return autocast(torch.device(self.device), self.precision)


def create_reference_model(
    stem: str, depth: int, channels: int, num_classes: int, genotype: str = GENOTYPE
) -> reference_model.Network:
    cells: Any = [(cell.edges, cell.concat) for cell in load_genotype(genotype).cells.values()]
    return reference_model.Network(depth, channels, num_classes, cells=cells, imagenet=stem == "imagenet")


def create_step(case: Case) -> Step:
    torch.manual_seed(0)
    if case.work == "search":
        return _create_hdarts_search_step(case) if case.setting == "hdarts" else _create_reference_search_step(case)
    num_classes = 1000 if case.stem == "imagenet" else 10
    model: Any
    if case.setting in ("hdarts", *RUNTIMES):
        size = {"depth": case.depth, "channels": case.channels, "device": case.device}
        model = timm.create_model(f"{case.genotype}_{case.stem}", aux_head=case.work == "train", **size)
    else:
        model = create_reference_model(case.stem, case.depth, case.channels, num_classes, case.genotype)
        model = _prepare_baseline(model, case, reference_model.Cell)
    images, labels = case.create_batch()

    def compute_logits() -> Any:
        with case.autocast():
            return model(images)

    if case.work == "infer":
        model = reparameterize_model(model.eval())
        if case.setting in RUNTIMES:
            return create_runtime_step(case.setting, model, images)
        return torch.inference_mode()(_capture_if_enabled(compute_logits, [], case))
    if case.setting == "hdarts":  # with the recipe's auxiliary loss and drop path, which the baseline omits
        recipe = RECIPES[case.stem]
        step = TrainingStep(model, recipe, DistributedContext(images.device), case.precision)
        return lambda: step(images, labels, LR, recipe.drop_path)
    sgd = _create_sgd(model, case)
    return _capture_if_enabled(
        lambda: _train_step(sgd, lambda: cross_entropy(compute_logits().float(), labels)), [sgd], case
    )


def _create_hdarts_search_step(case: Case) -> Step:
    supernet, alphas = Supernet(case.depth, case.channels).to(case.device), Alphas().to(case.device)
    step = SearchStep(
        supernet, alphas, DistributedContext(torch.device(case.device)), order=case.order, precision=case.precision
    )
    batches = case.create_batch(), case.create_batch()
    return lambda: step(*batches, LR)


def _create_reference_search_step(case: Case) -> Step:
    model = _prepare_baseline(reference_model.Network(case.depth, case.channels), case, reference_model.MixedEdge)
    alphas = (1e-3 * torch.randn(5, 14, 8, device=case.device)).requires_grad_()
    weights, tuned = list(model.parameters()), case.setting != "stock"
    sgd, adam = (
        _create_sgd(model, case),
        torch.optim.Adam([alphas], 3e-4, (0.5, 0.999), weight_decay=1e-3, fused=tuned or None),
    )
    training, validation = case.create_batch(), case.create_batch()

    def compute_loss(batch: tuple[Tensor, Tensor], needs_alpha_grad: bool, needs_weight_grad: bool) -> Tensor:
        model.requires_grad_(needs_weight_grad or not tuned)
        with case.autocast():
            return cross_entropy(
                model(batch[0], alphas if needs_alpha_grad or not tuned else alphas.detach()), batch[1]
            )

    def perturb_weights(direction: Any, distance: Any) -> None:
        with torch.no_grad():
            torch._foreach_add_(weights, torch._foreach_mul(direction, distance))

    def run_step() -> Tensor:
        adam.zero_grad()
        if case.order == 1:
            compute_loss(validation, True, False).backward()
        else:
            grads = torch.autograd.grad(compute_loss(training, False, True), weights)
            perturb_weights(grads, -LR)
            direct, *direction = torch.autograd.grad(compute_loss(validation, True, True), [alphas, *weights])
            perturb_weights(grads, LR)
            epsilon, perturbed_grads = 0.01 / nn.utils.get_total_norm(direction), []
            for distance in (epsilon, -2 * epsilon):
                perturb_weights(direction, distance)
                perturbed_grads += torch.autograd.grad(compute_loss(training, True, False), alphas)
            perturb_weights(direction, epsilon)
            alphas.grad = direct - LR * (perturbed_grads[0] - perturbed_grads[1]) / (2 * epsilon)
        adam.step()
        return _train_step(sgd, lambda: compute_loss(training, False, True))

    return _capture_if_enabled(run_step, [sgd, adam], case)


def _capture_if_enabled(step: Callable[[], Tensor], optimizers: list[torch.optim.Optimizer], case: Case) -> Step:
    is_enabled = case.setting in REPLAYED and case.device != "cpu"
    return CudaGraphRunner(step, optimizers, torch.device(case.device)) if is_enabled else step


def _prepare_baseline(model: nn.Module, case: Case, region: type[nn.Module]) -> Any:
    model.to(case.device, memory_format=case.memory_format)  # type: ignore[call-overload]
    if case.setting == "compiled whole":
        from torch._inductor import config as inductor_config

        inductor_config.freezing = case.work == "infer"  # folds BatchNorm, and casts the weights once
        model.compile(dynamic=False)
    elif case.setting == "compiled":
        torch._dynamo.config.recompile_limit = 256
        for module in model.modules():
            if isinstance(module, region):
                module.compile(dynamic=False)
    return model


def _create_sgd(model: nn.Module, case: Case) -> torch.optim.SGD:
    return torch.optim.SGD(model.parameters(), LR, 0.9, weight_decay=3e-4, fused=case.setting != "stock" or None)


def _train_step(sgd: torch.optim.SGD, loss: Callable[[], Tensor]) -> Tensor:
    sgd.zero_grad()
    (value := loss()).backward()
    nn.utils.clip_grad_norm_(sgd.param_groups[0]["params"], 5)
    sgd.step()
    return value.detach()


def count_operator_calls(case: Case) -> int:
    """Counts the operators that one step dispatches, apart from views. On a GPU each is about one launch."""

    class Counter(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            self.calls += not operator.is_view
            return operator(*args, **kwargs or {})

    step = create_step(case)
    for _ in range(2):  # the first step also creates the optimizers' state
        with Counter() as counter:
            step()
    return counter.calls


def time_step(step: Step, case: Case, min_steps: int = 2, min_seconds: float = 5) -> float:
    """Returns the median seconds per step, after a warm-up. On a GPU, `step` must have run once already."""
    times: list[float] = []
    # A loop over batches lets the host run ahead of the GPU. A single image is timed for its latency.
    group_size = 1 if case.device == "cpu" or case.batch == 1 else GPU_STEPS_PER_SAMPLE
    while len(times) <= min_steps or sum(times[1:]) < min_seconds:
        started = time.perf_counter()
        for _ in range(group_size if times else 1):
            step()
        if case.device != "cpu":
            torch.accelerator.synchronize()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:]) / group_size


def compile_and_wait(step: Step) -> None:
    """Runs the first step, frees its GPU memory, and blocks until standard input has a line or ends."""
    step()
    torch.cuda.empty_cache()
    print(READY_MESSAGE, flush=True)
    sys.stdin.readline()


if __name__ == "__main__":
    case = Case(**json.loads(sys.argv[1]))
    torch.backends.cudnn.benchmark = case.setting not in ("hdarts", "stock")
    with use_backend("fused", strict=True):
        step = create_step(case)
        if "--wait" in sys.argv:
            compile_and_wait(step)
        elif case.device != "cpu":
            step()
        seconds = time_step(step, case, min_seconds=5 if case.device == "cpu" else 0.3)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(
        json.dumps(
            {"seconds": seconds, "gb": (peak if case.device == "cpu" else torch.cuda.max_memory_allocated()) / 1e9}
        )
    )
