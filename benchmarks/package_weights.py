"""Prepares trained weights for the package: `python -m benchmarks.package_weights MODEL DATA --out DIR`."""

import json
from pathlib import Path
from typing import Annotated

import typer
from safetensors.torch import load_file, save

from timm_hdarts import api
from timm_hdarts.utils.files import create_atomic_path
from timm_hdarts_cli import exit_on_user_error, options


def package_weights(
    model: Annotated[Path, typer.Argument(exists=True, file_okay=False, help="A model directory from hdarts train.")],
    data: options.Data,
    out: Annotated[Path, typer.Option(help="The model directory to create.")],
) -> None:
    """Copy a model directory with its weight matrices in fp16, and record the accuracy of the copy."""
    config = json.loads((model / "config.json").read_bytes())
    # BatchNorm tensors stay in fp32: they are small, and a running variance can exceed the range of fp16.
    tensors = {name: x.half() if x.ndim > 1 else x for name, x in load_file(model / "model.safetensors").items()}
    with create_atomic_path(out) as temp_path:
        temp_path.mkdir()
        (temp_path / "model.safetensors").write_bytes(save(tensors))
        (temp_path / "config.json").write_text(json.dumps(config))
        accuracy = api.evaluate(temp_path, data)
        print(f"Top-1: {config['evaluation']['top1']:.2f}% after training, {accuracy.top1:.2f}% in fp16.")
        config["evaluation"] |= {"top1": accuracy.top1, "top5": accuracy.top5, "images": accuracy.images}
        (temp_path / "config.json").write_text(json.dumps(config, indent=2) + "\n")


if __name__ == "__main__":
    with exit_on_user_error():
        typer.run(package_weights)
