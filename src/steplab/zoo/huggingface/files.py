"""Finds a model's config and weights, on disk or on the hub."""

import json
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors

from steplab.core.errors import InputError

_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
_LARGEST_JSON = 100_000_000


def read_config(name: str) -> tuple[str, dict[str, Any]]:
    """The folder or hub id that holds the model, and its config's contents."""
    path = Path(name).expanduser().absolute()
    if path.is_dir():
        return str(path), _read_json(path / "config.json")
    if path.exists():
        return str(path.parent), _read_json(path)
    if name.endswith(".json") or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise InputError(f"there is no file or folder {name!r}")
    try:
        downloaded = hub.hf_hub_download(name, "config.json")
    except Exception as error:  # The exception types vary with the version of huggingface_hub.
        raise _hub_error(error) from None
    return name, _read_json(Path(downloaded))


def require_weights(place: str, settings: dict[str, Any]) -> None:
    """Refuses a checkpoint that is not plain safetensors. The weights are not fetched here."""
    if settings.get("quantization_config"):
        raise InputError("the checkpoint is quantized and cannot be trained; drop pretrained=true")
    if not _has_safetensors(place):
        raise InputError(
            f"pretrained=true needs model.safetensors, and {place} has none; "
            "pickled checkpoints (pytorch_model.bin) are never loaded"
        )


def _has_safetensors(place: str) -> bool:
    if Path(place).is_dir():
        whole, index = (Path(place, name) for name in _WEIGHTS)
        if whole.is_file() or not index.is_file():
            return whole.is_file()
        shards = _read_json(index).get("weight_map")
        return isinstance(shards, dict) and all(
            str(shard).endswith(".safetensors") for shard in shards.values()
        )
    if any(isinstance(hub.try_to_load_from_cache(place, name), str) for name in _WEIGHTS):
        return True
    try:
        return any(hub.file_exists(place, name) for name in _WEIGHTS)
    except Exception as error:
        raise _hub_error(error) from None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _LARGEST_JSON:
            raise InputError(f"{path} is too large to be a config; name the model's folder")
        # Given bytes, json detects byte-order marks, UTF-16 and UTF-32.
        settings = json.loads(path.read_bytes(), object_hook=_special_float)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(settings, dict):
        raise InputError(f"{path} must hold a JSON object, not a {type(settings).__name__}")
    return settings


def _special_float(value: dict[str, Any]) -> Any:
    """transformers writes infinity and NaN in the form `{"__float__": "Infinity"}`."""
    is_special = len(value) == 1 and value.get("__float__") in ("Infinity", "-Infinity", "NaN")
    return float(value["__float__"]) if is_special else value


def _hub_error(error: Exception) -> InputError:
    if isinstance(error, errors.HFValidationError):
        return InputError("this is not a file, a folder or a hub id such as openai-community/gpt2")
    if isinstance(error, errors.GatedRepoError):
        return InputError("the model is gated; accept its terms on the hub and run `hf auth login`")
    if isinstance(error, errors.RepositoryNotFoundError):
        return InputError("there is no such folder, and the hub has no such model or it is private")
    cause = (str(error.__cause__ or error).strip() or type(error).__name__).splitlines()[0]
    return InputError(f"there is no such folder, and downloading from the hub failed: {cause}")
