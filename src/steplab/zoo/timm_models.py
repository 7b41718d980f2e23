"""timm's models, with random weights."""

import re
from typing import Any

import timm
from torch import nn

from steplab.spec.errors import InputError, unknown
from steplab.spec.workload import Workload
from steplab.zoo.arguments import OptionalCount
from steplab.zoo.images import classifier, require_size


def named(
    name: str,
    options: dict[str, Any] | None = None,
    default_batch: int = 8,
    *,
    image_size: OptionalCount = None,
) -> Workload:
    """Any classifier that `timm.list_models` lists. `options` go to its constructor."""
    config = _config(name)
    channels, height, width = config.input_size
    # Backbones that are published without a head get one, so that they have a loss.
    settings = {"num_classes": config.num_classes or 1000} | (options or {})
    if image_size and (image_size, image_size) != (height, width):
        if patch := re.search(r"patch(\d+)", name):
            require_size(image_size, minimum=int(patch[1]))
        height = width = image_size
        if config.fixed_input_size:
            settings["img_size"] = image_size

    def model() -> nn.Module:
        try:
            return timm.create_model(name, pretrained=False, **settings)
        except (AssertionError, TypeError, ValueError) as error:
            if "img_size" not in settings:
                raise
            raise InputError(f"timm:{name} cannot take image_size {image_size}: {error}") from error

    return classifier(model, (channels, height, width), settings["num_classes"], default_batch)


def _config(name: str) -> Any:
    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture):
        raise unknown("timm model", architecture, timm.list_models())
    if architecture.endswith("_enc"):
        raise InputError(
            "this encoder has no classifier head; write a steplab.Workload with a loss for it"
        )
    try:
        return timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError:
        tagged = timm.list_models(f"{architecture}.*", include_tags=True)
        raise unknown("tag", tag, [each.partition(".")[2] for each in tagged]) from None
