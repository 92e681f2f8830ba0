import getpass
import json
import threading

import pytest
import timm
import torch

from tests.helpers import run_python
from tests.interop.loopback_hub import COMMIT, Hub

# huggingface_hub reads its settings on import, so each client is a process of its own.
PRELUDE = """
import json, os, sys, timm, torch, timm_hdarts
from timm_hdarts import api
from timm_hdarts.models.io import load_model
images = torch.linspace(-2, 2, 864).view(2, 3, 12, 12)
results = {}
def record_result(name, action):
    try:
        results[name] = action()
    except timm_hdarts.HdartsError as error:
        results[name] = str(error)
def pull(repo):
    return timm.create_model("hf-hub:" + repo, pretrained=True).eval()(images).tolist()
"""


@pytest.fixture
def hub():
    with Hub() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def run_client(hub, trained_run_directory, tmp_path):
    def run_script(script, **environment):
        settings = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_TOKEN": "hf_test", "HF_HUB_OFFLINE": "0"}
        settings |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        script = f"{PRELUDE}{script}\nprint(json.dumps(results))"
        return json.loads(
            run_python("-c", script, trained_run_directory, **settings | environment).stdout.splitlines()[-1]
        )

    return run_script


def test_push_and_pull(hub, run_client, trained_run_directory):
    hub.private |= {"forbidden/existing": True, "me/edited": True}
    hub.files["me/edited", "README.md"] = b"---\nlicense: mit\n---\nMy own text.\n"
    pushed = run_client("""
for name in ("me/net", "forbidden/net", "dropped/net", "not a name", "forbidden/existing", "me/edited"):
    record_result(name, lambda: api.push(sys.argv[1], name))
record_result("rejected", lambda: api.push(sys.argv[1], "me/rejected", license="not-a-license"))
record_result("again", lambda: api.push(sys.argv[1], "me/net"))
record_result("public", lambda: api.push(sys.argv[1], "me/open", public=True, license="mit"))
record_result("to public", lambda: api.push(sys.argv[1], "me/open"))
timm_hdarts.register("mine", "snas")
model = timm.create_model("mine_cifar", depth=5, channels=4).eval()
timm.models.push_to_hf_hub(model, "me/by-timm")
results["logits"] = model(images).tolist()
del os.environ["HF_TOKEN"]
record_result("no token", lambda: api.push(sys.argv[1], "me/other"))
""")
    assert pushed["me/net"] == pushed["again"] == f"{hub.url}/me/net"
    assert hub.private == {
        "forbidden/existing": True,
        "me/edited": True,
        "me/net": True,
        "me/open": False,
        "me/by-timm": False,
    }
    expected = {
        "forbidden/net": "refused access",
        "dropped/net": "connection to the Hub failed",
        "not a name": "USER/NAME",
        "rejected": "unknown license",
    }
    for name, message in (expected | {"to public": "add --public", "no token": "hf auth login"}).items():
        assert message in pushed[name]

    files = {name: content for (repo, name), content in hub.files.items() if repo == "me/net"}
    assert files.keys() == {"config.json", "model.safetensors", "README.md", "cells.png"}
    text = (files["README.md"] + files["config.json"]).decode()
    assert (
        str(trained_run_directory.parent) not in text and f"/{getpass.getuser()}" not in text and "license" not in text
    )
    assert "top-1 100.00%" in text and "mult-adds" in text and '["blue", "green", "red"]' in text
    assert ("forbidden/existing", "model.safetensors") in hub.files
    assert b"license: mit" in hub.files["me/edited", "README.md"] and hub.files["me/edited", "README.md"].endswith(
        b"---\nMy own text.\n"
    )
    assert b"license: mit" in hub.files["me/open", "README.md"]

    script = """
results["by_hdarts"], results["by_timm"] = pull("me/net"), pull("me/by-timm")
record_result("absent", lambda: load_model("hf-hub:me/absent"))
"""
    local = timm.create_model(f"local-dir:{trained_run_directory / 'model'}", pretrained=True).eval()
    logits = local(torch.linspace(-2, 2, 864).view(2, 3, 12, 12)).tolist()
    for offline, message in (("0", "not found on the Hub"), ("1", "offline mode is on")):
        pulled = run_client(script, HF_HUB_OFFLINE=offline)
        assert (pulled["by_hdarts"], pulled["by_timm"]) == (logits, pushed["logits"])
        assert message in pulled["absent"]


def test_pushed_weights_can_replace_a_packaged_entry(hub, run_client):
    results = run_client(f"""
from timm_hdarts.models import io, pretrained
api.push("hdarts_cifar", "owner/cifar", public=True)
entry = pretrained.create_cifar10_weights(hf_hub_id="owner/cifar@{COMMIT}")
pretrained.PRETRAINED_WEIGHTS["remote_cifar.cifar10"] = entry
timm_hdarts.register("remote", "hdarts")
for name in ("hdarts_cifar", "remote_cifar"):
    model = timm.create_model(name, pretrained=True).eval()
    results[name] = model(images).tolist(), model.pretrained_cfg["label_names"], io.load_model_metadata(name).evaluation
""")
    assert results["remote_cifar"] == results["hdarts_cifar"]
    assert "license: apache-2.0" in hub.files["owner/cifar", "README.md"].decode()
    assert f"top-1 {results['hdarts_cifar'][2]['top1']:.2f}%" in hub.files["owner/cifar", "README.md"].decode()
