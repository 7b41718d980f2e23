"""torchvision's detectors, trained with their own losses on a fixed number of random boxes."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from steplab.core.errors import InputError
from steplab.core.workload import Workload
from steplab.zoo.images import require_size
from steplab.zoo.losses import widened

_BOXES = 8  # COCO has about seven objects in an image.
_KEYPOINTS = 17
_FIXED_SIZES = {"ssd300_vgg16": 300, "ssdlite320_mobilenet_v3_large": 320}


def workload(name: str, build: Callable[..., nn.Module], image_size: int | None) -> Workload:
    """The detector that `build` makes, without its pretrained backbone."""
    fixed = _FIXED_SIZES.get(name)
    size = image_size or fixed or (320 if "320" in name else 800)
    if fixed and size != fixed:
        raise InputError(f"image_size must be {fixed} for this model, not {size}")
    require_size(size, minimum=32)
    # By default, a detector scales every image to its usual size.
    resize = {} if fixed else {"min_size": size, "max_size": size}
    return Workload(
        model=partial(build, weights_backbone=None, **resize),
        batch=partial(_batch, name, size),
        loss=_loss,
        default_batch=2,
    )


def _batch(name: str, size: int, n: int) -> dict[str, Tensor]:
    # Whole numbers, so that a cast of the batch to half precision cannot collapse a box.
    corner = torch.randint(size // 2, (n, _BOXES, 2))
    extent = torch.randint(size // 8, size // 2, (n, _BOXES, 2))
    batch = {
        "images": torch.rand(n, 3, size, size),
        "boxes": torch.cat([corner, corner + extent], dim=-1),
        "labels": torch.randint(1, 2 if name.startswith("keypoint") else 91, (n, _BOXES)),
    }
    if name.startswith("mask"):
        pixels = torch.arange(size)
        inside = (pixels >= corner[..., None]) & (pixels < (corner + extent)[..., None])
        batch["masks"] = (inside[:, :, 1, :, None] & inside[:, :, 0, None, :]).to(torch.uint8)
    if name.startswith("keypoint"):
        offsets = (torch.rand(n, _BOXES, _KEYPOINTS, 2) * extent[:, :, None]).long()
        visible = torch.ones(n, _BOXES, _KEYPOINTS, 1, dtype=torch.long)
        batch["keypoints"] = torch.cat([corner[:, :, None] + offsets, visible], dim=-1)
    return batch


def _loss(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    images = batch["images"]
    dtype = torch.promote_types(images.dtype, torch.float32)
    fields = {
        key: value.to(dtype) if key in ("boxes", "keypoints") else value
        for key, value in batch.items()
        if key != "images"
    }
    targets = [{key: value[i] for key, value in fields.items()} for i in range(len(images))]
    return torch.stack([widened(term) for term in model(list(images), targets).values()]).sum()
