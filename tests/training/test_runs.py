import errno
import json
import shutil
from pathlib import Path

import pytest
import timm
import torch
from filelock import FileLock
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests import runners
from tests.helpers import load_checkpoint_tensors, read_metrics, write_images
from timm_hdarts import HdartsError, HdartsNet, InputError, api, load_genotype, use_backend
from timm_hdarts.models.io import load_model, save_model
from timm_hdarts.optim.weight_optimizer import WeightOptimizer
from timm_hdarts.search.task import compute_default_arch_lr
from timm_hdarts.training import classification_setup
from timm_hdarts.training.recipes import RECIPES, SEARCH_RECIPE, create_imagenet_recipe
from timm_hdarts.training.step import TrainingStep

COMMANDS = ["search", "train"]


def test_search_writes_its_files_without_reading_test_images(tmp_path):
    write_images(tmp_path / "data/train", {"<script>alert(1)": 12, "b": 12})
    (tmp_path / "data/test/b").mkdir(parents=True)
    (tmp_path / "data/test/b/unreadable.png").touch()
    output_directory = tmp_path / "run"
    outcome = runners.run_command(
        "search", tmp_path / "data", output_directory, {"gamma": 10, "order": 2}, tensorboard=True
    )

    first, last = read_metrics(output_directory)
    assert {"epoch", "steps", "step_seconds", "train_loss", "val_top1", "derived_top1", "none_share"} <= set(last)
    assert last["entropy"] < first["entropy"]
    genotype = load_genotype(outcome.result)
    assert last["skips"] == {name: cell.count("skip_connect") for name, cell in genotype.cells.items()}
    assert api.derive(output_directory) == genotype and str(tmp_path) not in outcome.result.read_text()
    report = (output_directory / "report.html").read_text()
    assert "&lt;script&gt;alert(1)" in report and "<script" not in report and 'src="http' not in report
    logged = EventAccumulator(str(output_directory / "tensorboard")).Reload().Scalars("entropy")
    assert [event.value for event in logged] == pytest.approx([first["entropy"], last["entropy"]])


def test_trained_model_learns_and_loads_in_timm(trained_run_directory, images):
    assert (
        read_metrics(trained_run_directory)[-1]["val_top1"] == api.evaluate(trained_run_directory, images).top1 == 100
    )
    model = timm.create_model(f"local-dir:{trained_run_directory / 'model'}", pretrained=True).eval()
    config = timm.data.resolve_model_data_config(model)
    assert config["input_size"] == (3, 12, 12) and config["mean"][0] == pytest.approx((59.5 + 130 / 3) / 255, abs=0.01)
    logits = model(timm.data.create_transform(**config)(Image.open(images / "test/red/000.png"))[None])
    assert model.pretrained_cfg["label_names"][logits.argmax()] == "red"
    last = load_checkpoint_tensors(trained_run_directory)
    assert all(torch.equal(tensor, last[f"model.{name}"]) for name, tensor in model.state_dict().items())


def test_eval_matches_classes_by_name(trained_run_directory, images, tmp_path):
    shutil.copytree(images / "test/red", tmp_path / "red")
    shutil.copytree(images / "test/red", tmp_path / "green")
    accuracy = api.evaluate(trained_run_directory / "model", tmp_path, batch_size=3)
    assert (accuracy.top1, accuracy.top5, accuracy.images) == (50, 100, 8)
    (tmp_path / "green").rename(tmp_path / "pink")
    with pytest.raises(InputError, match="'pink'"):
        api.evaluate(trained_run_directory, tmp_path)


def test_cifar_recipe_matches_paper(images, tmp_path, monkeypatch):
    calls, step = [], TrainingStep._train_step

    def record_step(self, batch, labels, lr):
        model = self.model
        with torch.random.fork_rng():
            main, aux = (torch.nn.functional.cross_entropy(logits, labels) for logits in model.forward_with_aux(batch))
        result = step(self, batch, labels, lr)
        assert result[0].item() == pytest.approx((main + 0.4 * aux).item(), rel=1e-5)
        assert (batch == 0).all(1).sum((1, 2)).min() >= 9  # at least a corner of the 6-pixel cutout
        calls.append((lr, model.cells[0].drop_path.drop_prob, self.optimizer.sgd.defaults))
        return result

    monkeypatch.setattr(TrainingStep, "_train_step", record_step)
    runners.run_command("train", images, tmp_path)
    assert [*calls[0][:2], *calls[6][:2]] == pytest.approx([0.025, 0, 0.0125, 0.1])
    assert {"momentum": 0.9, "weight_decay": 3e-4, "nesterov": False}.items() <= calls[0][2].items()
    assert (RECIPES["cifar"].epochs, RECIPES["cifar"].batch_size) == (600, 96)


def test_schedules():
    assert [SEARCH_RECIPE.compute_lr(step, 100) for step in (0, 50, 100)] == pytest.approx([0.025, 0.013, 0.001])
    for epoch in range(250):  # P-DARTS sets the rate once per epoch
        factor = (245 - epoch) / 245 if epoch < 245 else (250 - epoch) / (245 * 5)
        expected = 0.5 * factor * min(1, (epoch + 1) / 5)
        assert create_imagenet_recipe(1024).compute_lr(epoch, 250) == pytest.approx(expected)
    assert create_imagenet_recipe(256).compute_lr(0, 250) == 0.1
    assert [compute_default_arch_lr(steps) for steps in (10**6, 19_550, 1_955)] == [3e-4, 3e-4, 3e-3]


def test_fine_tuning_keeps_weights_and_normalization(trained_run_directory, tmp_path):
    data = write_images(tmp_path / "data", {"x": 9, "y": 3}, size=(30, 20))
    outcome = api.train(
        trained_run_directory, data, tmp_path / "run", api.TrainSettings(pretrained=True, epochs=1, lr=0)
    )
    before, after = (
        timm.create_model(f"local-dir:{path}", pretrained=True)
        for path in (trained_run_directory / "model", outcome.result)
    )
    assert torch.equal(after.stem[0][0].weight, before.stem[0][0].weight)
    assert after.pretrained_cfg["mean"] == before.pretrained_cfg["mean"]
    assert (after.num_classes, after.pretrained_cfg["label_names"]) == (2, ["x", "y"])


@pytest.mark.parametrize(("classes", "is_reused"), [(["blue", "green", "red"], True), (["x", "y", "z"], False)])
def test_fine_tuning_keeps_classifier_only_for_same_classes(classes, is_reused, trained_run_directory, tmp_path):
    data = write_images(tmp_path / "data", dict.fromkeys(classes, 3))
    outcome = api.train(
        trained_run_directory, data, tmp_path / "run", api.TrainSettings(pretrained=True, epochs=1, lr=0, seed=1)
    )
    before, after = (load_model(path).get_classifier().weight for path in (trained_run_directory, outcome.result))
    assert torch.equal(before, after) is is_reused


def test_run_that_kept_the_classifier_resumes(images, tmp_path, monkeypatch):
    save_model(timm.create_model("dla46_c", num_classes=3), tmp_path / "model", classes=["x", "y", "z"])
    settings = api.TrainSettings(pretrained=True, epochs=2, img_size=32)  # DLA's classifier is a convolution
    arguments = tmp_path / "model", images, tmp_path / "run", settings
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(classification_setup, "get_class_names", lambda model: [])
        assert api.train(*arguments, api.RunOptions(stop_after=0)).result is None
    assert len(api.train(*arguments).metrics) == 2


def test_streamed_training_resumes_exactly(tmp_path):
    data = write_images(tmp_path / "data", {"x": 7, "y": 7}, size=(150, 170), suffix="jpg")
    settings = api.TrainSettings(depth=5, channels=4, epochs=1, batch_size=4, img_size=136)
    api.train("darts_v2_imagenet", data, tmp_path / "uninterrupted", settings)
    assert (
        api.train("darts_v2_imagenet", data, tmp_path / "resumed", settings, api.RunOptions(stop_after=0)).result
        is None
    )
    api.train("darts_v2_imagenet", data, tmp_path / "resumed", settings, api.RunOptions(workers=1))
    torch.testing.assert_close(
        *(load_checkpoint_tensors(tmp_path / run) for run in ("resumed", "uninterrupted")), rtol=0, atol=0
    )


def test_other_timm_models_train(images, tmp_path):
    outcome = api.train("test_resnet", images, tmp_path, api.TrainSettings(recipe="fast", epochs=1, img_size=32))
    assert not isinstance(timm.create_model(f"local-dir:{outcome.result}", pretrained=True), HdartsNet)
    assert json.loads((tmp_path / "settings.json").read_text())["muon"] is not None


@pytest.mark.parametrize("command", COMMANDS)
def test_run_resumes_on_other_backend_and_runs_in_bf16(command, images, tmp_path):
    runners.run_command(command, images, tmp_path / "moved", {"epochs": 1}, stop_after=0)
    with use_backend("portable"):
        assert runners.run_command(command, images, tmp_path / "moved", {"epochs": 1}).result.exists()
    assert runners.run_command(
        command, images, tmp_path / "bf16", {"epochs": 1, "limit": 8, "precision": "bf16"}
    ).result.exists()


@pytest.mark.parametrize("command", COMMANDS)
def test_changed_settings_or_data_are_refused(command, images, tmp_path):
    output_directory, moved = tmp_path / "run", shutil.copytree(images, tmp_path / "moved")
    runners.run_command(command, images, output_directory, stop_after=0)
    runners.run_command(command, moved, output_directory, stop_after=0)
    with pytest.raises(InputError, match="seed: stored=0, requested=4"):
        runners.run_command(command, images, output_directory, {"seed": 4})
    with pytest.raises(InputError, match=f'command: stored="{command}"'):
        runners.run_command("train" if command == "search" else "search", images, output_directory)
    shutil.copy(moved / "train/red/001.png", moved / "train/red/002.png")
    with pytest.raises(InputError, match=r"data\.training\.digest"):
        runners.run_command(command, moved, output_directory)


def test_locked_foreign_damaged_or_newer_directory_is_refused(images, tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(InputError, match="another process"):
        runners.run_command("train", images, tmp_path)
    (tmp_path / "model").mkdir()
    with pytest.raises(InputError, match="holds model but no run"):
        runners.run_command("train", images, tmp_path)
    (tmp_path / "model").rmdir()
    runners.run_command("train", images, tmp_path, stop_after=0)
    (tmp_path / "checkpoint.pt").write_bytes((tmp_path / "checkpoint.pt").read_bytes()[:500])
    with pytest.raises(HdartsError, match=r"checkpoint\.pt is damaged"):
        runners.run_command("train", images, tmp_path)
    (tmp_path / "settings.json").write_text(json.dumps({"format": 1000}))
    with pytest.raises(HdartsError, match="newer timm_hdarts"):
        runners.run_command("train", images, tmp_path)


def raise_disk_full(path, content):
    path.write_text("the start")
    raise OSError(errno.ENOSPC, "No space left on device")


def make_weights_infinite(optimizer, loss, lr):
    optimizer.weights[0].data.fill_(torch.inf)


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("owner", "name", "fault", "message"),
    [
        (Path, "write_bytes", raise_disk_full, r"cannot write .*checkpoint\.pt: No space left"),
        (WeightOptimizer, "backward_and_step", make_weights_infinite, "stopped being finite in epoch 1. The last good"),
        (WeightOptimizer, "backward_and_step", lambda *_: torch.empty(2**60, dtype=torch.uint8), "out of memory"),
    ],
    ids=["full disk", "not finite", "no memory"],
)
def test_failure_keeps_last_checkpoint(command, owner, name, fault, message, images, tmp_path, monkeypatch):
    runners.run_command(command, images, tmp_path, stop_after=0)
    good = (tmp_path / "checkpoint.pt").read_bytes()
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(HdartsError, match=message):
        runners.run_command(command, images, tmp_path, checkpoint_every=0)
    assert (tmp_path / "checkpoint.pt").read_bytes() == good
    assert not list(tmp_path.glob(".*.partial"))


def test_checkpoint_with_zeroed_block_is_refused(images, tmp_path):
    runners.run_command("train", images, tmp_path, stop_after=0)
    content = bytearray((tmp_path / "checkpoint.pt").read_bytes())
    content[len(content) // 2 : len(content) // 2 + 4096] = bytes(4096)
    (tmp_path / "checkpoint.pt").write_bytes(content)
    assert torch.load(tmp_path / "checkpoint.pt", weights_only=True)  # PyTorch does not notice
    with pytest.raises(HdartsError, match=r"checkpoint\.pt is damaged"):
        runners.run_command("train", images, tmp_path)


def test_run_logs_class_counts_and_parameters_without_auxiliary_head(images, tmp_path, caplog):
    runners.run_command("train", images, tmp_path, stop_after=0)
    parameter_count = sum(x.numel() for x in HdartsNet("darts_v2", depth=5, channels=4, num_classes=3).parameters())
    assert f"({parameter_count / 1e6:.2f}M parameters)" in caplog.text
    assert "train: 48 images ('blue' 16, 'green' 16, 'red' 16)" in caplog.text
    assert "test: 13 images ('blue' 5, 'green' 4, 'red' 4)" in caplog.text
