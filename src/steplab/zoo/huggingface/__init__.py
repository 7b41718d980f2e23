"""Models from transformers, with the task and the inputs inferred from the config."""

import copy
import dataclasses
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any, NamedTuple

import torch
import transformers
from safetensors import SafetensorError
from torch import nn
from transformers import GenerationConfig

from steplab.core import values
from steplab.core.errors import InputError
from steplab.core.workload import Workload
from steplab.zoo.arguments import Attention, Flag, OptionalCount, Rank
from steplab.zoo.huggingface import configs, files, objectives, repairs, tasks, text_models
from steplab.zoo.huggingface.head import describe_head
from steplab.zoo.huggingface.inputs import InputMaker
from steplab.zoo.huggingface.lora import add_lora

TaskName = Annotated[str | None, values.choice(*tasks.TASKS)]
LossName = Annotated[str, values.choice("plain", "chunked")]
Quantization = Annotated[str | None, values.choice("nf4")]
_EXPERTS_NOTE = "quantize=nf4 stores linear layers in 4 bits, but not the stacked expert weights"


class _ModelArguments(NamedTuple):
    """The arguments that `hf:` and the zoo's models have in common."""

    seq_len: int | None
    image_size: int | None
    attention: str | None
    layers: int | None
    lora: int
    quantize: str | None
    loss: str


def named(
    name: str,
    *,
    task: TaskName = None,
    seq_len: OptionalCount = None,
    image_size: OptionalCount = None,
    attention: Attention = None,
    layers: OptionalCount = None,
    lora: Rank = 0,
    quantize: Quantization = None,
    loss: LossName = "plain",
    pretrained: Flag = False,
    trust_remote_code: Flag = False,
) -> Workload:
    """The model of a hub id, a folder or a config file."""
    place, settings = files.read_config(name)
    config = configs.parse(settings, place, trust_remote_code)
    if pretrained:
        files.require_weights(place, settings)
    arguments = _ModelArguments(seq_len, image_size, attention, layers, lora, quantize, loss)
    given = (arguments, place if pretrained else None)
    if text := text_models.find(config, task, pretrained):
        workload = _workload(text.config, text.task, *given, text.model_class, text.is_whole)
        return dataclasses.replace(workload, notes=text.notes + workload.notes)
    return _workload(config, task or tasks.infer(config), *given)


def built_in(
    model_type: str,
    task: str,
    settings: dict[str, Any] | None = None,
    default_batch: int = 8,
    unset: Sequence[str] = (),
    class_name: str | None = None,
    sgd_rate: float | None = None,
    *,
    seq_len: OptionalCount = None,
    image_size: OptionalCount = None,
    attention: Attention = None,
    layers: OptionalCount = None,
    lora: Rank = 0,
    quantize: Quantization = None,
    loss: LossName = "plain",
) -> Workload:
    """A zoo model: the defaults of a model type, changed by `settings`.

    `unset` names the settings that are null, which TOML cannot write. `class_name` is for a class
    that transformers does not list under the task. With `sgd_rate`, the optimizer is SGD.
    """
    config = configs.parse({"model_type": model_type} | (settings or {}) | dict.fromkeys(unset))
    chosen = getattr(transformers, class_name) if class_name else None
    arguments = _ModelArguments(seq_len, image_size, attention, layers, lora, quantize, loss)
    workload = _workload(config, task, arguments, None, chosen)
    optimizer = partial(torch.optim.SGD, lr=sgd_rate) if sgd_rate else None
    return dataclasses.replace(workload, default_batch=default_batch, optimizer=optimizer)


def _workload(
    config: Any,
    task_name: str,
    arguments: _ModelArguments,
    checkpoint: str | None = None,
    model_class: Any = None,
    text_only: bool = False,
) -> Workload:
    seq_len, image_size, attention, layers, lora, quantize, loss = arguments
    task = tasks.TASKS[task_name]
    if loss == "chunked" and task_name != "causal-lm":
        raise InputError(
            f"loss=chunked is for causal language models, and this model's task is {task_name}; "
            "use loss=plain"
        )
    if quantize and not lora:
        raise InputError(
            "quantize=nf4 freezes the linear layers, so it needs adapters to train; "
            "add --arg lora=8, or another rank"
        )
    if layers:
        config = configs.with_layers(config, layers, text_only)
    configs.prepare_for_training(config, task_name)
    model_class = model_class or tasks.model_class(config, task_name)
    if attention == "sdpa" and not getattr(model_class, "_supports_sdpa", True):
        raise InputError(f"{model_class.__name__} has no sdpa attention; use attention=eager")
    inputs = InputMaker(config, model_class, seq_len, image_size, resizable=checkpoint is None)
    objective = task.objective(inputs)
    inputs.refuse_unused(task_name)
    if loss == "chunked":
        from steplab.zoo.huggingface.chunked_loss import ChunkedLoss

        random = partial(_build, model_class, config, attention, None, text_only)
        objective = objectives.causal_lm(inputs, ChunkedLoss(describe_head(random, inputs.options)))
    build = partial(_build, model_class, config, attention, checkpoint, text_only)
    return Workload(
        model=_with_adapters(build, lora, task.new_head, bool(quantize)) if lora else build,
        batch=objective.batch,
        loss=objective.loss,
        tokens=_count_tokens if inputs.has_text else None,
        defer_weights=True,
        notes=(_EXPERTS_NOTE,) if quantize and _has_experts(config) else (),
    )


def _has_experts(config: Any) -> bool:
    keys = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
    return any(getattr(config.get_text_config(), key, None) for key in keys)


def _with_adapters(
    build: Callable[[], Any], rank: int, train_head: bool, quantize: bool
) -> Callable[[], nn.Module]:
    if not quantize:
        return lambda: add_lora(build(), rank, train_head)
    from steplab.zoo.huggingface import nf4

    nf4.load_quantizer()  # so that a missing torchao is reported before the model is built

    def build_quantized() -> nn.Module:
        model = add_lora(build(), rank, train_head)
        nf4.quantize_frozen(model)
        return model

    return build_quantized


def _build(
    model_class: Any, config: Any, attention: str | None, checkpoint: str | None, text_only: bool
) -> nn.Module:
    config = copy.deepcopy(config)  # A model writes to its config.
    if model_class.config_class is config.sub_configs.get("text_config"):
        config = config.get_text_config()  # Build only the language model of a multimodal model.
    options = {"dtype": torch.float32, "attn_implementation": attention}
    if checkpoint is not None:
        model = _from_checkpoint(model_class, checkpoint, config=config, **options)
    else:
        model = _from_config(model_class, config, **options)
    if text_only:
        text_models.strip(model)
    repairs.apply(model, config.model_type)
    return model.train()


def _from_config(model_class: Any, config: Any, **options: Any) -> nn.Module:
    try:
        # The Auto classes call this after choosing a class. Here the class is already chosen.
        return model_class._from_config(config, **options)
    except ValueError as error:
        raise InputError(f"{model_class.__name__} refuses its config: {error}") from error


def _from_checkpoint(model_class: Any, checkpoint: str, **options: Any) -> nn.Module:
    # The Trainer can free and reload only the weights that are read in its own thread.
    os.environ.setdefault("HF_DEACTIVATE_ASYNC_LOAD", "1")
    try:
        # Given no generation config, transformers reads config.json again, as plain UTF-8.
        return model_class.from_pretrained(
            checkpoint, use_safetensors=True, generation_config=GenerationConfig(), **options
        )
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot load the weights of {checkpoint}: {error}") from error


def _count_tokens(batch: dict[str, torch.Tensor]) -> int:
    return sum(batch[key].numel() for key in ("input_ids", "decoder_input_ids") if key in batch)
