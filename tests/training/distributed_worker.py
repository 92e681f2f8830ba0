"""What each of two processes does under torchrun for test_distributed.py."""

import sys
from pathlib import Path

import torch
from torch import distributed

from tests import runners
from tests.helpers import TINY_SEARCH
from timm_hdarts import HdartsError, HdartsNet, api
from timm_hdarts.optim import weight_optimizer
from timm_hdarts.search.architect import SearchStep
from timm_hdarts.search.supernet import Alphas, Supernet
from timm_hdarts.training import recipes
from timm_hdarts.training.distributed import DistributedContext
from timm_hdarts.training.step import TrainingStep
from timm_hdarts.training.trainer import Trainer


def compute_unclipped_grads(context, batch_index):
    """Returns the gradients of one search step and one training step on batch number `batch_index`."""
    torch.manual_seed(0)
    supernet, alphas, model = Supernet(5, 2), Alphas(), HdartsNet("darts_v2", depth=5, channels=4)
    batch = torch.randn(2, 4, 3, 8, 8)[batch_index], torch.randint(10, (2, 4))[batch_index]
    clip, weight_optimizer.MAX_GRAD_NORM = weight_optimizer.MAX_GRAD_NORM, float("inf")
    SearchStep(supernet, alphas, context, arch_lr=0)(batch, batch, lr=0)
    TrainingStep(model, recipes.RECIPES["fast"], context)(*batch, lr=0)
    weight_optimizer.MAX_GRAD_NORM = clip
    return [parameter.grad for module in (supernet, alphas, model) for parameter in module.parameters()]


def main(images, output_directory):
    distributed.init_process_group("gloo")
    rank, results, run = distributed.get_rank(), {}, Trainer.run

    def run_and_record(self):
        outcome = run(self)
        results[self.task.settings.get("method", self.task.settings["command"])] = self.task.modules.state_dict()
        return outcome

    Trainer.run = run_and_record
    results["gradients"] = compute_unclipped_grads(DistributedContext(torch.device("cpu"), rank, 2), rank)
    for command in ("search", "prune", "train"):
        # The second process is given its own directory, as on another host; it must write nothing there.
        uninterrupted, resumed = (
            output_directory / f"rank{rank}" / command / name for name in ("uninterrupted", "resumed")
        )
        runners.run_command(command, images, uninterrupted)
        assert runners.run_command(command, images, resumed, stop_after=0 if rank else None).result is None
        runners.run_command(command, images, resumed)
    settings = api.SearchSettings(**TINY_SEARCH, method="prune", nodes=2, ops="skip_connect,dil_conv_3x3")
    outcome = api.search(
        images, output_directory / f"rank{rank}" / "seeds", settings, api.RunOptions(device="cpu"), seeds=2
    )
    results["ranking"] = [row["top1_mean"] for row in outcome.metrics]
    try:
        runners.run_command("train", images, resumed, {"seed": 5})
    except HdartsError as error:
        results["refusal"] = str(error)
    try:
        runners.run_command("train", images, output_directory / "unequal", {"seed": rank})
    except HdartsError as error:
        results["disagreement"] = "different settings or data" in str(error)
    torch.save(results, output_directory / f"{rank}.pt")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
