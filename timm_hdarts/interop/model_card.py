"""The model card, whose generated section is replaced by later pushes unless it has been edited."""

import hashlib
import json
import re
from typing import Any

from huggingface_hub import ModelCard
from jinja2 import Environment, PackageLoader
from timm.data import resolve_model_data_config
from yaml import YAMLError

from timm_hdarts.errors import InputError
from timm_hdarts.models.complexity import compute_complexity
from timm_hdarts.models.io import ModelMetadata, get_class_names
from timm_hdarts.models.pretrained import CREDITS, PretrainedWeights
from timm_hdarts.utils.logging import logger

_GENERATED_SECTION = re.compile(r"<!-- timm_hdarts:begin (\w+) -->\n(.*)\n<!-- timm_hdarts:end -->", re.DOTALL)
_DEFAULT_METADATA = {"library_name": "timm", "pipeline_tag": "image-classification"}


def render_model_card(network: Any, repo: str, metadata: ModelMetadata, entry: PretrainedWeights | None = None) -> str:
    """Returns the generated section of the card. `entry` is given if `network` has exactly the weights of one."""
    config, class_names = resolve_model_data_config(network), get_class_names(network)
    environment = Environment(loader=PackageLoader("timm_hdarts.interop", "."), autoescape=True, trim_blocks=True)
    body = environment.get_template("model_card.md.jinja").render(
        repo=repo,
        network=network,
        config=config,
        complexity=compute_complexity(network, config["input_size"]),
        evaluation=metadata.evaluation,
        reported_accuracy=entry and entry.reported_accuracy,
        credit=CREDITS.get(str(network.pretrained_cfg.get("origin_url"))),  # a config's own text is not trusted
        bit_depth=metadata.bit_depth,
        classes=json.dumps(class_names, ensure_ascii=False) if class_names else None,  # one line cannot end its fence
    )
    return f"<!-- timm_hdarts:begin {_compute_checksum(body)} -->\n{body}\n<!-- timm_hdarts:end -->"


def update_readme(readme: str, section: str, license: str | None) -> str:
    """Returns `readme`, which may be empty, with the generated `section` and any `license`. Edits are kept."""
    try:
        card = ModelCard(readme if readme.lstrip().startswith("---") else f"---\n{{}}\n---\n{readme}")
    except (ValueError, YAMLError) as error:
        raise InputError(f"the metadata of the repository's README.md is not valid: {error}") from None
    for key, value in _DEFAULT_METADATA.items():
        card.data[key] = card.data.get(key) or value
    if license:
        card.data["license"] = license
    match = _GENERATED_SECTION.search(card.text)
    if not card.text.strip():
        card.text = f"\n{section}\n"
    elif match and match[1] == _compute_checksum(match[2]):
        card.text = card.text[: match.start()] + section + card.text[match.end() :]
    else:
        logger.warning("the text of README.md is kept and may describe older weights. Delete it to get a new card.")
    return card.content


def _compute_checksum(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
