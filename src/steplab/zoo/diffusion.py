"""Stable Diffusion's U-Net from diffusers, trained to predict the velocity of noised latents.

The noise is drawn with the batch, so the loss is a function of the batch alone. The frozen
autoencoder and text encoder are not run: their outputs are random, as if read from a cache.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import DDPMScheduler, UNet2DConditionModel
from torch import Tensor, nn

from steplab.core.workload import Workload
from steplab.zoo.arguments import Count
from steplab.zoo.images import require_size
from steplab.zoo.losses import widened

_PIXELS_PER_LATENT = 8
_LATENT_CHANNELS = 4
_TIMESTEPS = 1000


def unet(settings: dict[str, Any], *, image_size: Count, seq_len: Count) -> Workload:
    """`image_size` is that of the picture, eight times the latent's; `seq_len` the prompt's."""
    halvings = len(settings["block_out_channels"]) - 1
    multiple = _PIXELS_PER_LATENT * 2**halvings
    require_size(image_size, minimum=multiple, multiple=multiple)
    side = image_size // _PIXELS_PER_LATENT
    return Workload(
        model=partial(UNet2DConditionModel, **settings),
        batch=partial(_batch, side, seq_len, settings["cross_attention_dim"]),
        loss=_loss,
        default_batch=1,
    )


def _batch(side: int, seq_len: int, prompt_width: int, n: int) -> dict[str, Tensor]:
    schedule = DDPMScheduler(_TIMESTEPS, 0.00085, 0.012, beta_schedule="scaled_linear")
    latents, noise = torch.randn(2, n, _LATENT_CHANNELS, side, side)
    timesteps = torch.randint(_TIMESTEPS, (n,))
    return {
        "latents": schedule.add_noise(latents, noise, timesteps),
        "timesteps": timesteps,
        "prompt": torch.randn(n, seq_len, prompt_width),
        "velocity": schedule.get_velocity(latents, noise, timesteps),
    }


def _loss(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    (predicted,) = model(batch["latents"], batch["timesteps"], batch["prompt"], return_dict=False)
    return F.mse_loss(widened(predicted), widened(batch["velocity"]))
