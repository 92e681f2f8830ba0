"""Two processes under NCCL. With one GPU they share it, and communicate over the loopback interface."""

import torch

from tests.gpu.helpers import requires_cuda
from tests.helpers import run_python
from tests.training.test_distributed import TORCHRUN

pytestmark = requires_cuda


def test_ranks_agree_and_cuda_graphs_match_eager_steps(images, tmp_path):
    states = []
    for flag in ("0", "1"):
        (directory := tmp_path / flag).mkdir()
        run_python(*TORCHRUN, "-m", "tests.gpu.nccl_worker", images, directory, HDARTS_DISTRIBUTED_GRAPHS=flag)
        first, second = (torch.load(directory / f"{rank}.pt", weights_only=True) for rank in range(2))
        torch.testing.assert_close(first, second, rtol=0, atol=0)
        assert first["states"].keys() == {"search", "train"} and (first["replay_count"] > 0) == (flag == "1")
        states.append(first["states"])
    torch.testing.assert_close(*states, rtol=0, atol=0)
