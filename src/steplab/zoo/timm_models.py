"""timm's models, with random weights."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import timm
from timm.models.byobnet import ByoBlockCfg
from torch import nn

from steplab.core.errors import InputError, unknown
from steplab.core.workload import Workload
from steplab.zoo.arguments import OptionalCount
from steplab.zoo.images import classifier, require_size
from steplab.zoo.shrink import shrunk


def named(
    name: str,
    options: dict[str, Any] | None = None,
    default_batch: int = 8,
    shrink: dict[str, Any] | None = None,
    gains: Sequence[str] = (),
    *,
    image_size: OptionalCount = None,
) -> Workload:
    """Any classifier that `timm.list_models` lists. `options` go to its constructor.

    `shrink` holds the arguments of `shrunk`. Parameters whose names end in one of `gains` start at
    0.5. timm starts them at zero, which gives the branch that they scale no gradient.
    """
    config = _config(name)
    channels, height, width = config.input_size
    # Backbones that are published without a head get one, so that they have a loss.
    settings: dict[str, Any] = {"num_classes": config.num_classes or 1000} | (options or {})
    if "blocks" in settings:
        settings["blocks"] = _stages(settings["blocks"])
    if image_size and (image_size, image_size) != (height, width):
        if patch := re.search(r"patch(\d+)", name):
            require_size(image_size, minimum=int(patch[1]))
        height = width = image_size
        if config.fixed_input_size:
            settings["img_size"] = image_size
    shape = (channels, height, width)

    def model() -> nn.Module:
        build = partial(_create, name, settings)
        built = shrunk(build, shape, **shrink) if shrink else build()
        for key, parameter in built.named_parameters():
            if key.endswith(tuple(gains)):
                nn.init.constant_(parameter, 0.5)
        return built

    return classifier(model, shape, settings["num_classes"], default_batch)


def _create(name: str, settings: dict[str, Any]) -> nn.Module:
    try:
        return timm.create_model(name, pretrained=False, **settings)
    except (AssertionError, TypeError, ValueError) as error:
        if not (size := settings.get("img_size")):
            raise
        raise InputError(f"timm:{name} cannot take image_size {size}: {error}") from error


def _stages(stages: list[list[dict[str, Any]]]) -> tuple[tuple[ByoBlockCfg, ...], ...]:
    """Converts the catalogue's TOML tables to the block configs of timm's ByobNet."""
    return tuple(tuple(ByoBlockCfg(**block) for block in stage) for stage in stages)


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
