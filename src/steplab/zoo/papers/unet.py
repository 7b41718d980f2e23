"""U-Net (Ronneberger et al., 2015), with padding, batch norm and bilinear upsampling."""

from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steplab.core.workload import Workload
from steplab.zoo.arguments import OptionalCount
from steplab.zoo.images import require_size
from steplab.zoo.losses import widened
from steplab.zoo.papers.layers import conv_unit

_CLASSES = 2


def segmentation(
    widths: list[int], shape: list[int], *, image_size: OptionalCount = None
) -> Workload:
    """Labels each pixel. `image_size` replaces the height and width in `shape` by a square."""
    height, width = (image_size, image_size) if image_size else shape
    require_size(min(height, width), minimum=2 ** (len(widths) + 1))
    return Workload(
        model=partial(UNet, widths),
        batch=lambda n: (
            torch.rand(n, 3, height, width),
            torch.randint(_CLASSES, (n, height, width)),
        ),
        loss=_loss,
        default_batch=1,
    )


class UNet(nn.Module):
    """`widths` are those of the skips. The bottom is as wide as the last of them."""

    def __init__(self, widths: list[int]) -> None:
        super().__init__()
        self.down = nn.ModuleList(_pair(a, b, b) for a, b in pairwise([3, *widths]))
        self.bottom = _pair(widths[-1], widths[-1], widths[-1])
        self.up = nn.ModuleList(_pair(2 * a, a, b) for a, b in pairwise(widths[::-1] + widths[:1]))
        self.head = nn.Conv2d(widths[0], _CLASSES, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for level in self.down:
            skips.append(level(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.bottom(x)
        for level, skip in zip(self.up, reversed(skips), strict=True):
            x = F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True)
            # Pooling an odd size loses a row or a column.
            x = F.pad(x, (0, skip.shape[3] - x.shape[3], 0, skip.shape[2] - x.shape[2]))
            x = level(torch.cat([skip, x], dim=1))
        return self.head(x)


def _pair(inputs: int, middle: int, outputs: int) -> nn.Module:
    return nn.Sequential(*conv_unit(inputs, middle), *conv_unit(middle, outputs))


def _loss(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    """Cross-entropy plus the Dice loss of each image and class."""
    images, labels = batch
    logits = widened(model(images))
    guess = logits.softmax(dim=1)
    truth = labels[:, None] == torch.arange(_CLASSES, device=labels.device)[:, None, None]
    dice = 2 * (guess * truth).sum((2, 3)) / ((guess + truth).sum((2, 3)) + 1e-6)
    return F.cross_entropy(logits, labels) + 1 - dice.mean()
