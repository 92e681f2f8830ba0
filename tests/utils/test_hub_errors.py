"""Hub failures, from a mock transport inside the real client."""

import importlib
import time

import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.utils._http import default_client_factory

from timm_hdarts import HdartsError, api
from timm_hdarts.models.io import load_model_metadata
from timm_hdarts.utils.hub_errors import translate_hub_errors

# The client's HTTP library differs between its releases.
HTTP = importlib.import_module(type(huggingface_hub.get_session()).__module__.partition(".")[0])
REPO = "hf-hub:user/net"


def refuse_connection(request):
    raise HTTP.ConnectError("connection refused")


FAILURES = {
    "no connection": (refuse_connection, "connection to the Hub failed"),
    "server error": (lambda _: HTTP.Response(503), "answered 503"),
    "forbidden": (lambda _: HTTP.Response(403), r"refused access \(403\)"),
    "gated": (lambda _: HTTP.Response(403, headers={"X-Error-Code": "GatedRepo"}), "gated"),
    "proxy's page": (lambda _: HTTP.Response(200, text="<html>Sign in</html>"), "Hub"),
    "redirect loop": (lambda request: HTTP.Response(302, headers={"Location": str(request.url)}), "Hub"),
}
COMMANDS = {
    "model": lambda images, model, out: api.evaluate(REPO, images),
    "metadata": lambda images, model, out: load_model_metadata(REPO),
    "teacher": lambda images, model, out: api.fit(images, out, api.FitSettings(teacher=REPO, epochs=1)),
    "push": lambda images, model, out: api.push(model, "user/net"),
}


@pytest.fixture
def install_handler(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between retries
    monkeypatch.setenv("HF_TOKEN", "hf_test")
    yield lambda handler: huggingface_hub.set_client_factory(
        lambda: HTTP.Client(transport=HTTP.MockTransport(handler), follow_redirects=True, trust_env=False)
    )
    huggingface_hub.set_client_factory(default_client_factory)


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("failure", FAILURES)
def test_failure_names_repository_and_cause(failure, command, install_handler, images, tmp_path):
    handler, message = FAILURES[failure]
    install_handler(handler)
    with pytest.raises(HdartsError, match=f"user/net.*({message})"):
        COMMANDS[command](images, "hdarts_cifar", tmp_path / "run")


def test_error_outside_the_client_is_not_translated():
    with pytest.raises(ZeroDivisionError), translate_hub_errors("user/net"):
        divmod(1, 0)
