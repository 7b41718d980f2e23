"""Extracts the text model of a vision-language model. steplab trains only that part.

Each model's processor decides where image tokens go, and the config does not describe that, so
steplab cannot make image inputs. If transformers has a class for the text model, that class is
built. Otherwise, or to load a checkpoint, the whole model is built and the other parts are removed.
"""

import copy
import inspect
import re
from typing import Any, NamedTuple

import transformers
from torch import nn
from transformers.models.auto import modeling_auto

from steplab.core.errors import InputError
from steplab.zoo.huggingface import configs, tasks

_TABLES = ("MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES", "MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES")
_ON_TEXT = ("causal-lm", "seq2seq")
_NO_TEXT_MODEL = (
    *("vision-encoder-decoder", "git", "blip", "kosmos-2", "pi0", "pi05", "diffusion_gemma"),
    *("evolla", "phi4_multimodal", "voxtral_realtime", "qwen2_5_omni", "qwen3_omni_moe"),
)
"""Their text layers do not run alone, or do not predict the next token."""
_NOTE = "only the text model of this {} model is trained, on text, without its other encoders"
_OTHER_INPUTS = re.compile(r"vision|visual|image|vqmodel|audio")
_LLAMA_IN_IDEFICS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("hidden_act", "rms_norm_eps", "initializer_range", "tie_word_embeddings"),
    *("pad_token_id", "bos_token_id", "eos_token_id"),
)


class TextModel(NamedTuple):
    config: Any
    task: str
    model_class: Any
    is_whole: bool
    """Whether the class has the other encoders too, which `strip` must remove."""
    notes: tuple[str, ...]


def find(config: Any, task: str | None, pretrained: bool) -> TextModel | None:
    """None for any other model, and where the task or the config asks for another head."""
    if not pretrained:
        config = getattr(config, "thinker_config", config)  # Qwen Omni: skip the speech model
    whole = _whole_class(config)
    if whole is None or (task or _named_head(config) or _ON_TEXT[0]) not in _ON_TEXT:
        return None
    notes = (_NOTE.format(config.model_type),) if config.sub_configs else ()
    text = _text_config(config)
    own = "seq2seq" if text.is_encoder_decoder else "causal-lm"
    if not pretrained and text is not config and tasks.class_names(text, own):
        return TextModel(text, task or own, tasks.model_class(text, task or own), False, notes)
    for name in tasks.class_names(config, "causal-lm"):
        model_class = getattr(transformers, name)
        if text is not config and model_class.config_class is type(text):
            return TextModel(config, "causal-lm", model_class, False, notes)
    if config.is_encoder_decoder or text.is_encoder_decoder or task == "seq2seq":
        return None
    if config.model_type == "idefics" or _needs_images(whole):
        advice = "drop pretrained=true" if pretrained else "write a steplab.Workload"
        raise InputError(f"{whole.__name__} does not run on text alone; {advice}")
    return TextModel(config, "causal-lm", whole, True, notes)


def strip(model: Any) -> None:
    """Removes the modules that text does not pass through, so they are not counted or trained."""
    kept = [model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()]
    _strip(model, [each for each in kept if each is not None])


def _strip(module: nn.Module, kept: list[nn.Module]) -> None:
    for name, child in list(module.named_children()):
        if module in kept:
            unused = bool(_OTHER_INPUTS.search(name))
        else:
            unused = not any(each in kept for each in child.modules())
        if unused and next(child.parameters(), None) is not None:
            setattr(module, name, None)
        elif module not in kept:
            _strip(child, kept)
    if module not in kept:  # such as the vector that ends a row of an image
        for name, _ in list(module.named_parameters(recurse=False)):
            setattr(module, name, None)


def _whole_class(config: Any) -> Any:
    if config.model_type in _NO_TEXT_MODEL or tasks.remote_classes(config):
        return None
    names = (getattr(modeling_auto, table, {}).get(config.model_type) for table in _TABLES)
    return next((getattr(transformers, name, None) for name in names if name), None)


def _named_head(config: Any) -> str | None:
    named = (config.architectures or [""])[0]
    heads = (task for task in tasks.TASKS if task != "embedding")
    return next((task for task in heads if named in tasks.class_names(config, task)), None)


def _text_config(config: Any) -> Any:
    if config.model_type == "idefics":  # a Llama, with gated cross-attention between its layers
        settings = {key: getattr(config, key) for key in _LLAMA_IN_IDEFICS}
        words = config.vocab_size + config.additional_vocab_size
        return configs.parse(settings | {"model_type": "llama", "vocab_size": words})
    text = config.get_text_config()
    if text is config:
        return config
    text = copy.deepcopy(text)
    text.architectures = None
    if hasattr(config, "tie_word_embeddings"):  # the whole model ties its head by its own setting
        text.tie_word_embeddings = config.tie_word_embeddings
    return text


def _needs_images(model_class: Any) -> bool:
    images = inspect.signature(model_class.forward).parameters.get("pixel_values")
    return images is not None and images.default is images.empty
