import torch

from tests.helpers import assert_same_run, read_metrics, run_python
from tests.training.distributed_worker import compute_unclipped_grads
from timm_hdarts.training.distributed import DistributedContext

TORCHRUN = (
    "-m",
    "torch.distributed.run",
    "--nproc-per-node=2",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1",
)


def test_two_processes_agree_resume_and_average(images, tmp_path):
    run_python(*TORCHRUN, "-m", "tests.training.distributed_worker", images, tmp_path)
    first, second = (torch.load(tmp_path / f"{rank}.pt", weights_only=True) for rank in range(2))
    assert "seed: stored=0, requested=5" in first.pop("refusal") and "seed: stored=0, requested=5" in second.pop(
        "refusal"
    )
    assert first["disagreement"] and first.keys() == {"gradients", "paper", "prune", "train", "ranking", "disagreement"}
    torch.testing.assert_close(first, second, rtol=0, atol=0)

    local_grads = [
        compute_unclipped_grads(DistributedContext(torch.device("cpu")), batch_index) for batch_index in range(2)
    ]
    torch.testing.assert_close(first["gradients"], [(a + b) / 2 for a, b in zip(*local_grads, strict=True)])
    for command in ("search", "prune", "train"):
        assert_same_run(tmp_path / "rank0" / command / "resumed", tmp_path / "rank0" / command / "uninterrupted")
    assert read_metrics(tmp_path / "rank0/train/uninterrupted")[-1]["val_images"] == 13
    assert not (tmp_path / "rank1").exists()


def test_cli_distills_under_torchrun(images, trained_run_directory, tmp_path):
    settings = ("--depth", 5, "--channels", 4, "--epochs", 1, "--batch-size", 8, "--device", "cpu")
    settings += ("--teacher", trained_run_directory)
    result = run_python(*TORCHRUN, "-m", "timm_hdarts", "train", "darts_v2_cifar", images, "--out", tmp_path, *settings)
    assert result.stdout.count("The last model scores") == result.stderr.count("Epoch 1/1") == 1
    assert (tmp_path / "model/config.json").exists()
