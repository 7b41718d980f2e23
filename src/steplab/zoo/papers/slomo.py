"""Super SloMo (Jiang et al., 2018): makes the frame between two others from their optical flow."""

from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steplab.core.workload import Workload
from steplab.zoo.arguments import Count
from steplab.zoo.images import require_size
from steplab.zoo.losses import widened

_GAPS = 8  # Seven frames lie between the two that are given.


def interpolation(widths: list[int], vgg: list[list[int]], *, image_size: Count = 352) -> Workload:
    """`widths` are the levels of both U-Nets; `vgg` the stages of the perceptual loss's network."""
    require_size(image_size, minimum=2 ** len(vgg), multiple=2 ** (len(widths) - 1))

    def batch(n: int) -> tuple[Tensor, ...]:
        frames = (torch.rand(n, 3, image_size, image_size) - 0.5 for _ in range(3))
        return *frames, torch.randint(1, _GAPS, (n, 1, 1, 1)) / _GAPS

    return Workload(
        model=partial(SuperSloMo, widths, vgg),
        batch=batch,
        loss=lambda model, batch: model(*batch),
        optimizer=partial(torch.optim.Adam, lr=1e-4),
        default_batch=6,
    )


class SuperSloMo(nn.Module):
    """Returns the loss, since that has a network of its own: a frozen VGG."""

    def __init__(self, widths: list[int], vgg: list[list[int]]) -> None:
        super().__init__()
        self.flow = _UNet(6, widths, 4)
        self.refine = _UNet(20, widths, 5)
        self.vgg = _vgg(vgg).requires_grad_(False)

    def forward(self, first: Tensor, last: Tensor, truth: Tensor, t: Tensor) -> Tensor:
        flows = self.flow(torch.cat([first, last], dim=1))
        ahead, back = flows.chunk(2, dim=1)
        to_first = t * (t * back - (1 - t) * ahead)
        to_last = (1 - t) * ((1 - t) * ahead - t * back)
        rough = _warp(first, to_first), _warp(last, to_last)
        fixes = self.refine(torch.cat([first, last, flows, to_first, to_last, *rough], dim=1))
        visible = fixes[:, 4:].sigmoid()
        weights = (1 - t) * visible, t * (1 - visible)
        frame = (
            weights[0] * _warp(first, to_first + fixes[:, :2])
            + weights[1] * _warp(last, to_last + fixes[:, 2:4])
        ) / (weights[0] + weights[1])

        warping = _l1(rough[0], truth) + _l1(rough[1], truth)
        warping = warping + _l1(_warp(first, back), last) + _l1(_warp(last, ahead), first)
        perceptual = F.mse_loss(widened(self.vgg(frame)), widened(self.vgg(truth)))
        roughness = sum(widened(flows).diff(dim=axis).abs().mean() for axis in (2, 3))
        # The paper's 0.8 and 0.4 are for pixels up to 255. Roughness is summed over the two flows.
        return 204 * _l1(frame, truth) + 102 * warping + 0.005 * perceptual + 2 * roughness


class _UNet(nn.Module):
    def __init__(self, inputs: int, widths: list[int], outputs: int) -> None:
        super().__init__()
        kernels = [7, 5] + [3] * len(widths)
        self.down = nn.ModuleList(
            nn.Sequential(_conv(a, b, kernel), _conv(b, b, kernel))
            for (a, b), kernel in zip(pairwise([inputs, *widths]), kernels, strict=False)
        )
        self.up = nn.ModuleList(_conv(a, b) for a, b in pairwise(widths[::-1]))
        self.merge = nn.ModuleList(_conv(2 * width, width) for width in widths[-2::-1])
        self.head = _conv(widths[0], outputs)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for level in self.down:
            x = level(F.avg_pool2d(x, 2) if skips else x)
            skips.append(x)
        for up, merge, skip in zip(self.up, self.merge, skips[-2::-1], strict=True):
            x = up(F.interpolate(x, scale_factor=2, mode="bilinear"))
            x = merge(torch.cat([x, skip], dim=1))
        return self.head(x)


def _conv(inputs: int, outputs: int, kernel: int = 3) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2), nn.LeakyReLU(0.1))


def _vgg(stages: list[list[int]]) -> nn.Module:
    layers: list[nn.Module] = []
    inputs = 3
    for stage in stages:
        for width in stage:
            conv = nn.Conv2d(inputs, width, 3, padding=1)
            nn.init.kaiming_normal_(conv.weight)
            layers += [conv, nn.ReLU(inplace=True)]
            inputs = width
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers[:-2])  # The features are those of the last convolution.


def _warp(image: Tensor, flow: Tensor) -> Tensor:
    """Reads each pixel from where the flow points. Half precision cannot hold such positions."""
    right, down = widened(flow).unbind(dim=1)
    size = image.shape[-1]
    centres = torch.arange(size, dtype=right.dtype, device=right.device) + 0.5
    grid = torch.stack([right + centres, down + centres[:, None]], dim=-1) * (2 / size) - 1
    return F.grid_sample(widened(image), grid, align_corners=False).to(image.dtype)


def _l1(guess: Tensor, truth: Tensor) -> Tensor:
    return F.l1_loss(widened(guess), widened(truth))
