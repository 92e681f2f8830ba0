"""What each process does under torchrun for test_nccl.py."""

import os
import sys
from pathlib import Path

import torch

from tests import runners
from timm_hdarts.backends.cuda.graph_capture import CapturedGraph
from timm_hdarts.training.distributed import init_distributed
from timm_hdarts.training.trainer import Trainer


def main(images, output_directory):
    rank, states, replay_counts = int(os.environ["RANK"]), {}, [0]
    run, replay = Trainer.run, CapturedGraph.replay

    def run_and_record(trainer):
        outcome = run(trainer)
        states[trainer.directory.path.name] = {key: x.cpu() for key, x in trainer.task.modules.state_dict().items()}
        return outcome

    def count_and_replay(graph, inputs):
        replay_counts[0] += len(inputs) > 2  # a step has more inputs than a forward pass
        return replay(graph, inputs)

    Trainer.run, CapturedGraph.replay = run_and_record, count_and_replay
    if torch.cuda.device_count() == 1:  # NCCL accepts two ranks on one GPU only if they have different host IDs
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    device = f"cuda:{rank % torch.cuda.device_count()}"
    with init_distributed(device):
        for command, settings in (("search", {}), ("train", {"recipe": "fast"})):
            runners.run_command(command, images, output_directory / command, settings, device=device)
    torch.save({"states": states, "replay_count": replay_counts[0]}, output_directory / f"{rank}.pt")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
