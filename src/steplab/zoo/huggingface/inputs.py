"""Random text, images and sound of the shapes that a config asks for."""

import inspect
import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from steplab.core.errors import InputError
from steplab.zoo.huggingface.configs import parts
from steplab.zoo.images import require_size

Sampler = Callable[[int], Tensor]

_SEQ_LEN = 128
_IMAGE_SIZE = 224
_AUDIO_SECONDS = 4
_POSITION_LIMITS = (
    "max_position_embeddings",
    "max_target_positions",
    "max_encoder_position_embeddings",
    "max_decoder_position_embeddings",
    "max_seq_len",
)


class InputMaker:
    """Makes the functions that draw a model's inputs, and notes which arguments they used."""

    def __init__(
        self,
        config: Any,
        model_class: Any,
        seq_len: int | None,
        image_size: int | None,
        resizable: bool,
    ) -> None:
        self.config, self.model_class = config, model_class
        self.has_text = self.has_images = False
        self.options: dict[str, Any] = {}
        """Keyword arguments that the model's forward needs beside the batch."""
        self._seq_len, self._image_size, self._resizable = seq_len, image_size, resizable

    def text(self, shortest: int = 1, ends_with_eos: bool = False) -> Sampler:
        """Random tokens, none of them special.

        With `ends_with_eos`, each sequence ends in the EOS token, at which some models pool.
        """
        self.has_text = True
        config = self.config.get_text_config()
        length = self._length(config, shortest)
        vocabulary = getattr(config, "vocab_size", None) or 0
        special = self._special_tokens(vocabulary)
        if vocabulary <= len(special):
            raise InputError(f"the config's vocab_size, {vocabulary}, leaves no ordinary tokens")
        end = getattr(config, "eos_token_id", None) if ends_with_eos else None
        end = end[0] if end and isinstance(end, list) else end

        def draw(n: int) -> Tensor:
            tokens = torch.randint(vocabulary - len(special), (n, length))
            for skipped in special:
                tokens += tokens >= skipped
            if isinstance(end, int) and end < vocabulary:
                tokens[:, -1] = end
            return tokens

        return draw

    def images(self) -> Sampler:
        """Random pixel values. If `image_size` differs from the config's, the config is changed. A
        pretrained model interpolates its position embeddings instead."""
        self.has_images = True
        nested = getattr(self.config, "vision_config", None) or getattr(
            self.config, "encoder", None
        )
        config = nested or self.config
        usual = getattr(config, "image_size", None) or _IMAGE_SIZE
        size = self._image_size or usual
        if size != usual:
            patch = getattr(config, "patch_size", 1)
            require_size(size, minimum=patch if isinstance(patch, int) else 1)
            if self._resizable:
                config.image_size = size if isinstance(usual, int) else [size, size]
            elif "interpolate_pos_encoding" in self._forward_parameters():
                self.options["interpolate_pos_encoding"] = True
        height, width = (size, size) if isinstance(size, int) else size
        channels = getattr(config, "num_channels", 3)
        return lambda n: torch.randn(n, channels, height, width)

    def audio(self) -> tuple[str, Sampler]:
        """The name of the model's input, and a waveform or spectrogram for it."""
        config, name = self.config, self.model_class.main_input_name
        shape: tuple[int, ...]
        if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
            name, shape = "input_features", (config.num_mel_bins, 2 * config.max_source_positions)
        elif hasattr(config, "num_mel_bins") and hasattr(config, "max_length"):
            shape = (config.max_length, config.num_mel_bins)
        elif hasattr(config, "input_feat_per_channel"):
            shape = (100 * _AUDIO_SECONDS, config.input_feat_per_channel * config.input_channels)
        elif hasattr(config, "feature_projection_input_dim"):
            shape = (50 * _AUDIO_SECONDS, config.feature_projection_input_dim)
        elif name in ("input_values", "inputs"):
            shape = (16_000 * _AUDIO_SECONDS,)
        else:
            raise InputError(f"cannot tell the shape of a {config.model_type} model's {name}")
        return name, lambda n: torch.randn(n, *shape)

    def refuse_unused(self, task: str) -> None:
        """Refuses an argument that has no effect, as it would make equal cases look different."""
        if self._seq_len and not self.has_text:
            raise InputError(f"seq_len does not apply: {task} takes no text")
        if self._image_size and not self.has_images:
            raise InputError(f"image_size does not apply: {task} takes no images")

    def _forward_parameters(self) -> list[str]:
        return list(inspect.signature(self.model_class.forward).parameters)

    def _length(self, config: Any, shortest: int) -> int:
        if getattr(config, "axial_pos_embds", False):  # Reformer trains at one length only.
            only = math.prod(config.axial_pos_shape)
            if self._seq_len not in (None, only):
                raise InputError(f"seq_len must be {only}, the product of axial_pos_shape")
            return only
        limits = [getattr(config, key, None) for key in _POSITION_LIMITS]
        limit = min((n for n in limits if isinstance(n, int) and n > 0), default=sys.maxsize)
        limit -= self._reserved_positions(config)
        length = self._seq_len or min(_SEQ_LEN, limit)
        if length > limit:
            raise InputError(f"seq_len {length} is beyond the model's {limit} positions")
        if length < shortest:
            raise InputError(f"seq_len must be at least {shortest} for this task, not {length}")
        return length

    def _reserved_positions(self, config: Any) -> int:
        """RoBERTa-like models start their position ids after the padding token's id."""
        module = sys.modules[self.model_class.__module__]
        owners = [module, *filter(inspect.isclass, vars(module).values())]
        offset = any("create_position_ids_from_input_ids" in vars(owner) for owner in owners)
        if not offset or config.is_encoder_decoder:
            return 0
        return (getattr(config, "pad_token_id", None) or 0) + 1

    def _special_tokens(self, vocabulary: int) -> list[int]:
        """Padding, end and image tokens change what a model computes, so they are never drawn."""
        ids = [
            token
            for part in parts(self.config)
            for key, value in vars(part).items()
            if key.endswith(("_token_id", "_token_index", "pad_index"))
            for token in (value if isinstance(value, list) else [value])
        ]
        return sorted(
            {token for token in ids if isinstance(token, int) and 0 <= token < vocabulary}
        )
