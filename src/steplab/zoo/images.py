"""Classification of images and clips, whichever library the model is from."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from steplab.core.errors import InputError
from steplab.core.workload import Workload
from steplab.zoo.losses import class_loss

_AUXILIARY_WEIGHT = 0.3  # From the GoogLeNet paper.


def classifier(
    model: Callable[[], nn.Module], shape: Sequence[int], classes: int, default_batch: int = 8
) -> Workload:
    """Trains `model` to label random inputs of this shape."""
    return Workload(
        model=model,
        batch=lambda n: (torch.randn(n, *shape), torch.randint(classes, (n,))),
        loss=_loss,
        default_batch=default_batch,
    )


def require_size(image_size: int, minimum: int = 1, multiple: int = 1) -> None:
    """Refuses an image size that the model cannot take."""
    if image_size < minimum:
        raise InputError(f"image_size must be at least {minimum}, not {image_size}")
    if image_size % multiple:
        raise InputError(f"image_size must be a multiple of {multiple}, not {image_size}")


def _loss(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    images, labels = batch
    output = model(images)
    if isinstance(output, Tensor):
        return class_loss(output, labels)
    main, *auxiliary = (class_loss(logits, labels) for logits in output if logits is not None)
    return main + _AUXILIARY_WEIGHT * sum(auxiliary)
