"""Background Matting (Sengupta et al., 2020): the colours and opacity of a photo's subject."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steplab.core.workload import Workload
from steplab.zoo.arguments import Count
from steplab.zoo.images import require_size
from steplab.zoo.losses import widened
from steplab.zoo.papers.layers import Residual, conv_unit

_CUES = {"background": 3, "segmentation": 1, "motion": 4}
_CHANNELS = {"image": 3, **_CUES, "foreground": 3, "alpha": 1}


def supervised(width: int, shared: int, separate: int, *, image_size: Count = 512) -> Workload:
    """The paper's first phase. `shared` and `separate` count the decoders' residual blocks."""
    require_size(image_size, minimum=8, multiple=4)
    return Workload(
        model=partial(Matting, width, shared, separate),
        batch=lambda n: {
            key: 2 * torch.rand(n, channels, image_size, image_size) - 1
            for key, channels in _CHANNELS.items()
        },
        loss=_loss,
        optimizer=partial(torch.optim.Adam, lr=1e-4),
        default_batch=4,
    )


class Matting(nn.Module):
    """Encodes the image and three cues, lets the image select from each, and decodes twice."""

    def __init__(self, width: int, shared: int, separate: int) -> None:
        super().__init__()
        deep = 4 * width
        *early, late = _encoder(3, width)
        self.early, self.late = nn.Sequential(*early), late
        self.cues = nn.ModuleList(_encoder(channels, width) for channels in _CUES.values())
        self.select = nn.ModuleList(conv_unit(2 * deep, width, 1, bias=False) for _ in _CUES)
        combine = conv_unit(deep + len(_CUES) * width, deep, 1, bias=False)
        self.shared = nn.Sequential(combine, *_blocks(deep, shared))
        self.alpha = nn.Sequential(
            *_blocks(deep, separate),
            _up(deep, 2 * width),
            _up(2 * width, width),
            _head(width, 1),
            nn.Tanh(),
        )
        self.foreground = nn.Sequential(*_blocks(deep, separate), _up(deep, 2 * width))
        self.colours = nn.Sequential(_up(deep, width), _head(width, 3))

    def forward(self, image: Tensor, *cues: Tensor) -> tuple[Tensor, Tensor]:
        early = self.early(image)
        late = self.late(early)
        selected = [
            select(torch.cat([late, encode(cue)], dim=1))
            for encode, select, cue in zip(self.cues, self.select, cues, strict=True)
        ]
        shared = self.shared(torch.cat([late, *selected], dim=1))
        return self.alpha(shared), self.colours(torch.cat([self.foreground(shared), early], dim=1))


def _encoder(inputs: int, width: int) -> nn.Sequential:
    return nn.Sequential(
        conv_unit(inputs, width, 7, padding_mode="reflect"),
        conv_unit(width, 2 * width, stride=2),
        conv_unit(2 * width, 4 * width, stride=2),
    )


def _blocks(width: int, count: int) -> list[nn.Module]:
    return [Residual(width, padding_mode="reflect") for _ in range(count)]


def _up(inputs: int, outputs: int) -> nn.Module:
    double = nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True)
    return nn.Sequential(double, *conv_unit(inputs, outputs))


def _head(inputs: int, outputs: int) -> nn.Module:
    return nn.Conv2d(inputs, outputs, 7, padding=3, padding_mode="reflect")


def _loss(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    """L1 on the matte, its slopes, the foreground, and the image that they compose."""
    alpha, foreground = map(widened, model(batch["image"], *(batch[key] for key in _CUES)))
    error = alpha - batch["alpha"]
    opacity = (alpha + 1) / 2
    composite = opacity * foreground + (1 - opacity) * batch["background"]
    return (
        error.abs().mean()
        + sum(error.diff(dim=axis).abs().mean() for axis in (2, 3))
        + 2 * F.l1_loss(foreground, widened(batch["foreground"]))
        + F.l1_loss(composite, widened(batch["image"]))
    )
