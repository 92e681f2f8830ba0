"""Publishes a model, with a card, on the Hugging Face Hub."""

import os
import tempfile
from pathlib import Path

from huggingface_hub import HfApi, get_session, get_token
from huggingface_hub.errors import RemoteEntryNotFoundError, RepositoryNotFoundError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, validate_repo_id

from timm_hdarts.errors import HdartsError, InputError
from timm_hdarts.interop.model_card import render_model_card, update_readme
from timm_hdarts.models.io import find_pretrained_weights, load_model, load_model_metadata, save_model
from timm_hdarts.models.network import HdartsNet
from timm_hdarts.reporting.cells import render_cells
from timm_hdarts.utils.hub_errors import translate_hub_errors


def push(model: str | os.PathLike[str], repo: str, *, public: bool = False, license: str | None = None) -> str:
    """Uploads the weights, the config, a card and a drawing of the cells. Returns the repository's URL.

    Args:
        model: A model directory, a run directory, `hf-hub:USER/REPO` or a name with pretrained weights.
        repo: USER/NAME on the Hub. It is created if it does not exist.
        public: The repository's visibility. An existing repository must already have it.
        license: A license identifier for the card. By default it is that of the weights if they have one, and
            otherwise an existing card keeps its own.
    """
    network = load_model(model)
    license = license or network.pretrained_cfg.get("license")
    if not isinstance(network, HdartsNet):
        raise InputError(f"{model} is not a timm_hdarts model; timm's push_to_hf_hub publishes any other")
    if get_token() is None:
        raise HdartsError("pushing needs a Hugging Face token with write access: run `hf auth login` or set HF_TOKEN")
    metadata, api = load_model_metadata(model), HfApi()
    with tempfile.TemporaryDirectory() as temp_directory, translate_hub_errors(repo):
        validate_repo_id(repo)
        repo = repo if "/" in repo else api.get_full_repo_name(repo)
        exists = _check_existing_repository(api, repo, public)
        readme = _download_readme(api, repo, temp_directory) if exists else ""
        section = render_model_card(network, repo, metadata, find_pretrained_weights(model))
        readme = update_readme(readme, section, license)
        _validate_readme(api, readme)  # before the repository is created, so that a rejection leaves nothing
        directory = Path(temp_directory, "upload")
        save_model(network, directory, metadata=metadata)
        (directory / "cells.png").write_bytes(render_cells(network.genotype, "png"))
        (directory / "README.md").write_text(readme, encoding="utf-8")
        if not exists:  # a token may have write access to a repository without the right to create one
            api.create_repo(repo, private=not public)
        api.upload_folder(repo_id=repo, folder_path=directory, commit_message="Add model")
    return f"{api.endpoint}/{repo}"


def _check_existing_repository(api: HfApi, repo: str, public: bool) -> bool:
    """Returns whether `repo` exists. It raises InputError if its visibility differs from `public`."""
    try:
        is_public = not api.model_info(repo).private
    except RepositoryNotFoundError:
        return False
    if is_public and not public:
        raise InputError(f"{repo} exists and is public; add --public to upload to it")
    if public and not is_public:
        raise InputError(f"{repo} exists and is private; omit --public, or change its visibility on the Hub")
    return True


def _validate_readme(api: HfApi, readme: str) -> None:
    payload = {"content": readme, "repoType": "model"}
    hf_raise_for_status(
        get_session().post(f"{api.endpoint}/api/validate-yaml", json=payload, headers=build_hf_headers())
    )


def _download_readme(api: HfApi, repo: str, cache_directory: str) -> str:
    try:
        return Path(api.hf_hub_download(repo, "README.md", cache_dir=cache_directory)).read_text("utf-8-sig")
    except RemoteEntryNotFoundError:
        return ""
