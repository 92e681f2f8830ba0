import csv

from tests.cli.test_cli import find_suggested_command, hdarts  # noqa: F401
from timm_hdarts.models.complexity import compute_complexity
from timm_hdarts.models.io import load_model

SIZE = ("--depth", 5, "--channels", 2, "--epochs", 1, "--batch-size", 8, "--img-size", 6)


def test_budget_holds_for_network_of_suggested_command(hdarts, images, tmp_path):  # noqa: F811
    space = ("--nodes", 2, "--ops", "sep_conv_5x5,avg_pool_3x3")
    code, output, _ = hdarts("search", images, "--out", "run", "--seeds", 2, "--random", 1, *space, *SIZE)
    assert code == 0 and "random-1" in output and "ranks first" in output
    assert "name one, such as run/seed-" in hdarts("derive", "run")[2]

    network = ("--stem", "cifar", "--depth", 6, "--channels", 8, "--img-size", 12)
    network += ("--stem-channels", 10, "--squeeze-excite")
    output = hdarts("derive", "run/seed-1", "--max-params", "18k", "--max-mult-adds", "0.6M", *network)[1]
    assert hdarts(*find_suggested_command(output.replace("DATA", str(images)), "train"), "--epochs", 1)[0] == 0
    complexity = compute_complexity(load_model(tmp_path / "runs/train"), (3, 12, 12))
    assert complexity.params <= 18_000 and complexity.mult_adds <= 600_000
    assert f"{complexity.params:,} parameters, {complexity.mult_adds:,} mult-adds" in output

    rows = list(csv.DictReader(hdarts("compare", "run", "runs/train", "--csv")[1].splitlines()))
    assert [(row["command"], row["seeds"]) for row in rows] == [("search", "2"), ("train", "1")]
    assert int(rows[1]["mult_adds"]) == complexity.mult_adds
    assert f"| {complexity.params:,}" in hdarts("compare", "runs")[1]
    assert "snas" in hdarts("select", images, "run", "snas", "--out", "selection", "--repeats", 1, *SIZE)[1]
