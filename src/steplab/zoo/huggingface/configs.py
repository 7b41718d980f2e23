"""Makes a transformers config from its JSON, and changes it as the arguments ask."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from steplab.core.errors import InputError, nearest

_LAYER_COUNTS = re.compile(r"(n|num|num_hidden)_layers?|(num_)?(en|de)coder_(num_hidden_)?layers")
# Lists that are not per layer, although their length may happen to equal the number of layers.
_NOT_PER_LAYER = re.compile(r"token|conv|tdnn|architectures|(size|shape|dim|mean|std)$|^axial")
_DERIVED_FROM_DEPTH = (
    "stage_names",
    "out_features",
    "out_indices",
    "_out_features",
    "_out_indices",
)
# These skip layers or audio frames at random, so no two steps would do the same work.
_RANDOM_SKIPS = re.compile(r"(\w+_)?layerdrop|mask_(time|feature)_prob")


def parse(settings: dict[str, Any], place: str = "", trust_remote_code: bool = False) -> Any:
    """The config object. It keeps `auto_map` only if the model's own code is to be run."""
    # Both keys redirect the loading of weights.
    dropped = {"quantization_config", "transformers_weights"}
    remote = settings.get("auto_map") or {}
    names = settings.get("architectures") or []
    if not isinstance(remote, dict):
        raise InputError(f"the config's auto_map must be an object, not {remote!r}")
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise InputError(f"the config's architectures must be a list of names, not {names!r}")
    if not trust_remote_code:
        known = str(settings.get("model_type")) in CONFIG_MAPPING
        if remote and not (known and all(hasattr(transformers, name) for name in names)):
            raise InputError(
                "this model is defined by code in its repository, which is not run by default; "
                "if you trust that code, pass --arg trust_remote_code=true"
            )
        dropped.add("auto_map")
    if trust_remote_code and "AutoConfig" in remote:
        config_class = remote_class(remote["AutoConfig"], place)
    else:
        config_class = _config_class(settings)
    kept = {key: value for key, value in settings.items() if key not in dropped}
    return _construct(config_class, kept | {"name_or_path": place})


def remote_class(reference: str, place: str) -> Any:
    """A class from the model's own repository. Call it only with the user's consent."""
    try:
        return get_class_from_dynamic_module(reference, place)
    except (OSError, ImportError) as error:
        raise InputError(f"cannot load the model's code ({reference}): {error}") from None


def parts(config: Any) -> Iterator[Any]:
    """The config and all those nested in it."""
    yield config
    for value in vars(config).values():
        if isinstance(value, PreTrainedConfig):
            yield from parts(value)


def prepare_for_training(config: Any, task: str) -> None:
    """Switches off what serves only generation, or makes steps differ from each other."""
    for part in parts(config):
        part.return_dict = True
        if hasattr(part, "use_cache"):
            part.use_cache = False
        for key in filter(_RANDOM_SKIPS.fullmatch, list(vars(part))):
            setattr(part, key, 0.0)
    text = config.get_text_config()
    if task == "causal-lm" and hasattr(text, "is_decoder"):
        text.is_decoder = True  # Otherwise BERT-like models would see the tokens they predict.
    if task == "sequence-classification" and getattr(text, "pad_token_id", None) is None:
        text.pad_token_id = 0  # Decoders need it to find each sequence's last token.


def with_layers(config: Any, layers: int, text_only: bool = False) -> Any:
    """A copy with this many layers in every stack: encoder, decoder, tower or stage."""
    settings = config.to_dict()
    if not _set_layers((text_only and settings.get("text_config")) or settings, layers):
        raise InputError(f"layers cannot be set: a {config.model_type} config has no layer count")
    return _construct(type(config), settings | {"name_or_path": config.name_or_path})


def _set_layers(settings: dict[str, Any], layers: int) -> bool:
    nested = [
        _set_layers(value, layers)
        for value in settings.values()
        if isinstance(value, dict) and "model_type" in value
    ]
    if isinstance(settings.get("depths"), list | tuple):
        settings["depths"] = [layers] * len(settings["depths"])
        return True
    counts = {
        key: value
        for key, value in settings.items()
        if _LAYER_COUNTS.fullmatch(key) and isinstance(value, int)
    }
    for key, value in settings.items():
        per_layer = isinstance(value, list | tuple) and len(value) in counts.values()
        if per_layer and (key == "intermediate_size" or not _NOT_PER_LAYER.search(key)):
            settings[key] = list(itertools.islice(itertools.cycle(value), layers))
    if isinstance(own := settings.get("per_layer_config"), dict):
        settings["per_layer_config"] = {at: each for at, each in own.items() if int(at) < layers}
    if "attention_types" in settings and "attention_layers" in settings:
        settings["attention_types"] = [[settings["attention_layers"], 1]]  # GPT-Neo's short form.
    for key in _DERIVED_FROM_DEPTH:
        settings.pop(key, None)
    settings.update(dict.fromkeys(counts, layers))
    return bool(counts) or any(nested)


def _config_class(settings: dict[str, Any]) -> Any:
    model_type = settings.get("model_type")
    if model_type is None and "architecture" in settings:
        raise InputError(f"this is a timm model; name it timm:{settings['architecture']}")
    if not isinstance(model_type, str):
        raise InputError("the config has no model_type, so it is not a transformers config")
    if model_type not in CONFIG_MAPPING:
        guess = nearest(model_type, CONFIG_MAPPING.keys())
        raise InputError(
            f"transformers {transformers.__version__} has no model_type {model_type!r}"
            + (f"; did you mean {guess!r}?" if guess else "")
        )
    if model_type == "mistral" and "layer_types" in settings:
        model_type = "ministral"  # As AutoConfig reads it.
    return CONFIG_MAPPING[model_type]


def _construct(config_class: Any, settings: dict[str, Any]) -> Any:
    try:
        return config_class(**settings)
    except Exception as error:  # Each config class validates with exceptions of its own choice.
        raise InputError(f"the config is not valid: {' '.join(str(error).split())}") from None
