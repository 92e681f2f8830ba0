import re
import runpy

import numpy as np
import timm
import torch
from PIL import ExifTags, Image

from timm_hdarts.data.cache import preprocess_dataset
from timm_hdarts.data.config import DataConfig
from timm_hdarts.data.loader import Loader
from timm_hdarts.data.splits import DatasetSplits
from timm_hdarts.interop.model_card import render_model_card, update_readme
from timm_hdarts.models.io import ModelMetadata, load_model


def test_push_replaces_only_an_unedited_generated_section(trained_run_directory):
    network = load_model(trained_run_directory)
    old, new = (render_model_card(network, repo, ModelMetadata()) for repo in ("me/old", "me/new"))
    readme = update_readme("", old, "mit") + "\nMy notes.\n"
    assert update_readme(readme, new, None) == readme.replace(old, new)
    assert update_readme(readme, old, "apache-2.0") == readme.replace("license: mit", "license: apache-2.0")
    edited = readme.replace("An image classifier", "My classifier")
    assert update_readme(edited, new, None) == edited


def test_card_snippet_preprocesses_as_training_does(trained_run_directory, tmp_path, monkeypatch):
    network, exif = load_model(trained_run_directory).eval(), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    (tmp_path / "a").mkdir()
    for index, bit_depth in enumerate((10, 12)):  # the first image is a dark one of a 12-bit dataset
        samples = np.random.default_rng(0).integers(0, 2**bit_depth, (12, 12), dtype=np.uint16)
        Image.fromarray(samples).save(tmp_path / f"a/{index}.png", exif=exif)
    dataset = preprocess_dataset(DatasetSplits(tmp_path).load_evaluation()[0], DataConfig((3, 12, 12)), True)
    loader = Loader(dataset, network.pretrained_cfg["mean"], network.pretrained_cfg["std"], torch.device("cpu"), 0)
    ((expected, _),) = loader.load_batches([np.array([0])])

    card = render_model_card(network, "me/net", ModelMetadata(bit_depth=dataset.config.bit_depth))
    snippet = re.search(r"```python\n(.*?)```", card, re.DOTALL)[1].replace("image.jpg", "a/0.png")
    inputs = []
    network.register_forward_pre_hook(lambda _, arguments: inputs.extend(arguments))
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: network)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "snippet.py").write_text(snippet)
    runpy.run_path("snippet.py")
    torch.testing.assert_close(inputs, [expected])
    assert "pip install" in card
