from argparse import Namespace

import timm
import torch

from timm_hdarts import api
from timm_hdarts.models.io import load_model


def test_convert_keeps_layer_arguments_of_train_py(tmp_path):
    model_kwargs = {"depth": 5, "channels": 4, "act_layer": "silu", "output_stride": 16}
    model = timm.create_model("hdarts_imagenet", bn_eps=0.1, **model_kwargs).eval()
    arguments = Namespace(model="hdarts_imagenet", bn_eps=0.1, bn_momentum=None, model_kwargs=model_kwargs)
    torch.save({"state_dict": model.state_dict(), "args": arguments}, tmp_path / "last.pth.tar")
    api.convert(tmp_path / "last.pth.tar", tmp_path / "model")
    images = torch.randn(1, 3, 64, 64)
    assert torch.equal(load_model(tmp_path / "model").eval()(images), model(images))
