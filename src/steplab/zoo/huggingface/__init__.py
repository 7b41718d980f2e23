"""Models from transformers, with the task and the inputs inferred from the config."""

import copy
from functools import partial
from typing import Annotated, Any

import torch
from safetensors import SafetensorError
from torch import nn
from transformers import GenerationConfig

from steplab.spec import values
from steplab.spec.errors import InputError
from steplab.spec.workload import Workload
from steplab.zoo.arguments import Attention, Flag, OptionalCount, Rank
from steplab.zoo.huggingface import configs, files, tasks
from steplab.zoo.huggingface.inputs import Inputs
from steplab.zoo.huggingface.lora import add_lora

TaskName = Annotated[str | None, values.choice(*tasks.TASKS)]


def named(
    name: str,
    *,
    task: TaskName = None,
    seq_len: OptionalCount = None,
    image_size: OptionalCount = None,
    attention: Attention = None,
    layers: OptionalCount = None,
    lora: Rank = 0,
    pretrained: Flag = False,
    trust_remote_code: Flag = False,
) -> Workload:
    """The model of a hub id, a folder or a config file."""
    place, settings = files.read_config(name)
    config = configs.parse(settings, place, trust_remote_code)
    if pretrained:
        files.require_weights(place, settings)
    task = task or tasks.infer(config)
    checkpoint = place if pretrained else None
    return _workload(config, task, seq_len, image_size, attention, layers, lora, checkpoint)


def built_in(
    model_type: str,
    task: str,
    settings: dict[str, Any] | None = None,
    default_batch: int = 8,
    *,
    seq_len: OptionalCount = None,
    image_size: OptionalCount = None,
    attention: Attention = None,
    layers: OptionalCount = None,
    lora: Rank = 0,
) -> Workload:
    """A zoo model: the defaults of a model type, changed by `settings`."""
    config = configs.parse({"model_type": model_type} | (settings or {}))
    return _workload(
        config, task, seq_len, image_size, attention, layers, lora, batch=default_batch
    )


def _workload(
    config: Any,
    task_name: str,
    seq_len: int | None,
    image_size: int | None,
    attention: str | None,
    layers: int | None,
    lora: int,
    checkpoint: str | None = None,
    batch: int = 8,
) -> Workload:
    task = tasks.TASKS[task_name]
    if layers:
        config = configs.with_layers(config, layers)
    configs.prepare_for_training(config, task_name)
    model_class = tasks.model_class(config, task_name)
    if attention == "sdpa" and not getattr(model_class, "_supports_sdpa", True):
        raise InputError(f"{model_class.__name__} has no sdpa attention; use attention=eager")
    inputs = Inputs(config, model_class, seq_len, image_size, resizable=checkpoint is None)
    objective = task.objective(inputs)
    inputs.refuse_unused(task_name)
    build = partial(_build, model_class, config, attention, checkpoint)
    return Workload(
        model=(lambda: add_lora(build(), lora, task.new_head)) if lora else build,
        batch=objective.batch,
        loss=objective.loss,
        tokens=_count_tokens if inputs.has_text else None,
        default_batch=batch,
    )


def _build(
    model_class: Any, config: Any, attention: str | None, checkpoint: str | None
) -> nn.Module:
    config = copy.deepcopy(config)  # A model writes to its config.
    if model_class.config_class is config.sub_configs.get("text_config"):
        config = config.get_text_config()  # The language model alone, of a composite.
    options = {"dtype": torch.float32, "attn_implementation": attention}
    if checkpoint is not None:
        return _from_checkpoint(model_class, checkpoint, config=config, **options).train()
    try:
        # What the Auto classes call, less their choice of class, which is already made.
        return model_class._from_config(config, **options).train()
    except ValueError as error:
        raise InputError(f"{model_class.__name__} refuses its config: {error}") from error


def _from_checkpoint(model_class: Any, checkpoint: str, **options: Any) -> nn.Module:
    try:
        # Given no generation config, transformers reads config.json again, as plain UTF-8.
        return model_class.from_pretrained(
            checkpoint, use_safetensors=True, generation_config=GenerationConfig(), **options
        )
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot load the weights of {checkpoint}: {error}") from error


def _count_tokens(batch: dict[str, torch.Tensor]) -> int:
    return sum(batch[key].numel() for key in ("input_ids", "decoder_input_ids") if key in batch)
