"""torchvision's models, with random weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchvision import models

from steplab.core.errors import InputError, unknown
from steplab.core.workload import Workload
from steplab.zoo import detection
from steplab.zoo.arguments import Count, OptionalCount
from steplab.zoo.images import classifier, require_size
from steplab.zoo.losses import class_loss, widened
from steplab.zoo.shrink import shrunk

Builder = Callable[..., nn.Module]

_CLIP_FRAMES = 16


def named(name: str, *, image_size: OptionalCount = None) -> Workload:
    """Any model that `torchvision.models.list_models` lists."""
    name = name.lower()
    if name not in models.list_models():
        raise unknown("torchvision model", name, models.list_models())
    build = models.get_model_builder(name)
    family = build.__module__.split(".")[2]
    return _FAMILIES.get(family, _classification)(name, build, image_size)


def built_in(
    name: str,
    default_batch: int,
    classes: int = 1000,
    group_norm: bool = False,
    shrink: dict[str, Any] | None = None,
    *,
    image_size: Count = 224,
) -> Workload:
    """A convolutional classifier of the zoo. `shrink` holds the arguments of `shrunk`."""
    require_size(image_size, minimum=_recipe(name).meta["min_size"][0])
    shape = (3, image_size, image_size)
    options = {"norm_layer": partial(nn.GroupNorm, 32)} if group_norm else {}
    model = partial(models.get_model, name, num_classes=classes, **options)
    if shrink:
        model = partial(shrunk, model, shape, **shrink)
    return classifier(model, shape, classes, default_batch)


def _recipe(name: str) -> Any:
    """The description of a model's first published weights. Reading it downloads nothing."""
    return next(iter(models.get_model_weights(name)))


def _classification(name: str, build: Builder, image_size: int | None) -> Workload:
    recipe = _recipe(name)
    size = image_size or (224 if name.startswith("vit_") else recipe.transforms().crop_size[0])
    options: dict[str, Any] = {}
    if name.startswith("vit_"):
        require_size(size, multiple=int(name.rpartition("_")[2]))
        options = {"image_size": size}
    elif name.startswith("maxvit"):
        require_size(size, multiple=224)  # Its last grid, 32 times smaller, is cut into 7 × 7.
        options = {"input_size": (size, size)}
    elif name.endswith(("inception_v3", "googlenet")):
        # Inception's auxiliary head has no room for its convolution in a smaller image.
        require_size(size, minimum=299 if "inception" in name else recipe.meta["min_size"][0])
        options = {"init_weights": True}
    else:
        require_size(size, minimum=4 if name.startswith("swin") else recipe.meta["min_size"][0])
    return classifier(partial(build, **options), (3, size, size), 1000)


def _video(name: str, build: Builder, image_size: int | None) -> Workload:
    recipe = _recipe(name)
    usual = recipe.transforms().crop_size[0]
    size = image_size or usual
    if name.startswith("mvit") and size != usual:
        raise InputError(f"image_size must be {usual} for this model, not {size}")
    require_size(size, minimum=recipe.meta["min_size"][0] if name == "s3d" else 1)
    return classifier(build, (3, _CLIP_FRAMES, size, size), 400, default_batch=2)


def _segmentation(name: str, build: Builder, image_size: int | None) -> Workload:
    size = image_size or _recipe(name).transforms().resize_size[0]
    return Workload(
        model=partial(build, weights_backbone=None, num_classes=21),
        batch=lambda n: (torch.randn(n, 3, size, size), torch.randint(21, (n, size, size))),
        loss=lambda model, batch: class_loss(model(batch[0])["out"], batch[1]),
        default_batch=2,
    )


def _optical_flow(name: str, build: Builder, image_size: int | None) -> Workload:
    size = image_size or 368
    require_size(size, minimum=_recipe(name).meta["min_size"][0], multiple=8)
    return Workload(
        model=build,
        batch=lambda n: tuple(torch.randn(n, channels, size, size) for channels in (3, 3, 2)),
        loss=_flow_loss,
        default_batch=2,
    )


def _flow_loss(model: nn.Module, batch: tuple[Tensor, Tensor, Tensor]) -> Tensor:
    """RAFT's loss: the L1 error of every refinement, the later ones counting more."""
    first, second, flow = batch
    errors = [(widened(guess) - flow).abs().mean() for guess in model(first, second)]
    return torch.stack([0.8**age * error for age, error in enumerate(reversed(errors))]).sum()


_FAMILIES: dict[str, Callable[[str, Builder, int | None], Workload]] = {
    "video": _video,
    "segmentation": _segmentation,
    "detection": detection.workload,
    "optical_flow": _optical_flow,
}
