"""Compares the `finetune` recipe with a frozen linear probe: `python -m benchmarks.finetune DATA --out DIR`.

DATA holds plantdoc, trashnet and eurosat, each with train and test. The same command skips finished measurements and
resumes an interrupted one.
"""

import json
import shutil
from functools import partial
from pathlib import Path
from typing import Annotated

import timm
import torch
import typer
from safetensors.torch import save_file
from timm.data import create_transform, resolve_model_data_config
from torch import Tensor
from torch.nn import functional
from torchvision.datasets import ImageFolder

from timm_hdarts import api
from timm_hdarts.training.linear_probe import fit_logistic_regression
from timm_hdarts_cli import exit_on_user_error

# By model and dataset. Photos are reduced so that one CPU core suffices.
IMAGE_SIZES = {
    "xnas_imagenet": {"plantdoc": 96, "trashnet": 96, "eurosat": 64},
    "resnet18.a1_in1k": {"plantdoc": 64, "trashnet": 64, "eurosat": 64},
    "hdarts_cifar": {"plantdoc": 32, "trashnet": 32, "eurosat": 32},
}
EPOCH_COUNTS = (3, api.RECIPES["finetune"].epochs)
HOLDOUT = 0.01  # a run validates on these training images, so that only `evaluate` reads the test split
PROBE_WEIGHT_DECAYS = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1, 3e-1)
PROBE_ITERATIONS = 200
FOLD_COUNT = 5


def measure(
    data: Annotated[Path, typer.Argument(help="The directory of the three datasets.")],
    out: Annotated[Path, typer.Option(help="The directory for the runs and their results.")],
    model: Annotated[list[str] | None, typer.Option(help=f"Any of {', '.join(IMAGE_SIZES)}; by default all.")] = None,
    epochs: Annotated[list[int] | None, typer.Option(help=f"By default {EPOCH_COUNTS}.")] = None,
) -> None:
    """Run the selected measurements, and print all finished ones as a Markdown table."""
    if unknown := set(model or ()) - set(IMAGE_SIZES):
        raise typer.BadParameter(f"unknown models: {', '.join(sorted(unknown))}")
    for model_name in model or IMAGE_SIZES:
        for dataset_name, img_size in IMAGE_SIZES[model_name].items():
            dataset = data / dataset_name
            directory = out / model_name / dataset_name
            for epoch_count in epochs or EPOCH_COUNTS:
                run = directory / str(epoch_count)
                if not run.with_suffix(".json").exists():
                    settings = api.TrainSettings(
                        pretrained=True, epochs=epoch_count, img_size=img_size, holdout=HOLDOUT
                    )
                    if api.train(model_name, dataset, run, settings).result is None:
                        raise typer.Abort
                    record_accuracy(run, dataset)
                if not (directory / "probe.json").exists():
                    shutil.copytree(run / "model", directory / "probe", dirs_exist_ok=True)
                    weight_decay = replace_weights_with_probe(directory / "probe", model_name, dataset / "train")
                    record_accuracy(directory / "probe", dataset, weight_decay=weight_decay)
    print(format_table(out))


def record_accuracy(model_directory: Path, dataset: Path, **details: float) -> None:
    accuracy = api.evaluate(model_directory, dataset, split="test", batch_size=32)
    result = {"top1": accuracy.top1, "images": accuracy.images, **details}
    model_directory.with_suffix(".json").write_text(json.dumps(result) + "\n")


@torch.no_grad()
def replace_weights_with_probe(model_directory: Path, model_name: str, training_directory: Path) -> float:
    """Writes the pretrained backbone with a fitted classifier, and returns the classifier's weight decay.

    `model_directory` is a copy of a fine-tuned model, so the probe has the same preprocessing and test images.
    """
    tuned = timm.create_model(f"local-dir:{model_directory}")
    images = ImageFolder(training_directory, create_transform(**resolve_model_data_config(tuned)))
    class_indices = torch.tensor([tuned.pretrained_cfg["label_names"].index(name) for name in images.classes])
    labels = class_indices[images.targets]
    model = timm.create_model(model_name, pretrained=True, num_classes=tuned.num_classes).eval()
    batches = torch.utils.data.DataLoader(images, batch_size=32)
    embeddings = torch.cat([model.forward_head(model.forward_features(batch), pre_logits=True) for batch, _ in batches])
    weight_decay = max(PROBE_WEIGHT_DECAYS, key=partial(cross_validate_probe, embeddings, labels))
    weight, bias = fit_probe(embeddings, labels, tuned.num_classes, weight_decay)
    model.get_classifier().load_state_dict({"weight": weight, "bias": bias})
    save_file(model.state_dict(), model_directory / "model.safetensors")
    return weight_decay


def fit_probe(embeddings: Tensor, labels: Tensor, class_count: int, weight_decay: float) -> tuple[Tensor, Tensor]:
    return fit_logistic_regression(
        embeddings, labels, class_count, weight_decay=weight_decay, max_iterations=PROBE_ITERATIONS
    )


def cross_validate_probe(embeddings: Tensor, labels: Tensor, weight_decay: float) -> int:
    """Returns the number of training images that a probe classifies correctly while their fold is held out."""
    folds = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0)) % FOLD_COUNT
    correct_count = 0
    for fold in range(FOLD_COUNT):
        is_held_out = folds == fold
        weight, bias = fit_probe(embeddings[~is_held_out], labels[~is_held_out], int(labels.max()) + 1, weight_decay)
        predictions = functional.linear(embeddings[is_held_out], weight, bias).argmax(1)
        correct_count += int((predictions == labels[is_held_out]).sum())
    return correct_count


def format_table(out: Path) -> str:
    titles = ["Model", "Data", "Input", "Test images", "Frozen probe", *(f"{count} epochs" for count in EPOCH_COUNTS)]
    lines = [f"| {' | '.join(titles)} |", "|---" * len(titles) + "|"]
    for model_name, sizes in IMAGE_SIZES.items():
        for dataset_name, img_size in sizes.items():
            paths = [out / model_name / dataset_name / f"{name}.json" for name in ("probe", *EPOCH_COUNTS)]
            results = [json.loads(path.read_bytes()) if path.exists() else None for path in paths]
            if results[0]:
                cells = [f"`{model_name}`", dataset_name, f"{img_size} px", f"{results[0]['images']:,}"]
                cells += [f"{result['top1']:.1f}%" if result else "Not run" for result in results]
                lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    with exit_on_user_error():
        typer.run(measure)
