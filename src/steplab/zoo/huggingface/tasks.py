"""The tasks that a transformers model can be trained on, and which one a config is for."""

from collections.abc import Callable
from typing import Any, NamedTuple

import transformers
from transformers.models.auto import modeling_auto

from steplab.core.errors import InputError
from steplab.zoo.huggingface import objectives
from steplab.zoo.huggingface.configs import remote_class
from steplab.zoo.huggingface.inputs import InputMaker


class ModelTask(NamedTuple):
    """How to find a task's model class and train it."""

    auto_class: str
    table: str
    """Names transformers' table from model type to class: MODEL_FOR_<table>_MAPPING_NAMES."""
    objective: Callable[[InputMaker], objectives.TaskObjective]
    new_head: bool = False
    """Whether fine-tuning starts the head afresh, so that it trains beside LoRA's adapters."""


# Where several tasks fit a config, the first wins.
TASKS = {
    "seq2seq": ModelTask("AutoModelForSeq2SeqLM", "SEQ_TO_SEQ_CAUSAL_LM", objectives.seq2seq),
    "speech-seq2seq": ModelTask(
        "AutoModelForSpeechSeq2Seq", "SPEECH_SEQ_2_SEQ", objectives.speech_seq2seq
    ),
    "contrastive": ModelTask(
        "AutoModelForZeroShotImageClassification",
        "ZERO_SHOT_IMAGE_CLASSIFICATION",
        objectives.contrastive,
    ),
    "masked-lm": ModelTask("AutoModelForMaskedLM", "MASKED_LM", objectives.masked_lm),
    "causal-lm": ModelTask("AutoModelForCausalLM", "CAUSAL_LM", objectives.causal_lm),
    "image-to-text": ModelTask(
        "AutoModelForImageTextToText", "IMAGE_TEXT_TO_TEXT", objectives.image_to_text
    ),
    "image-classification": ModelTask(
        "AutoModelForImageClassification",
        "IMAGE_CLASSIFICATION",
        objectives.image_classification,
        True,
    ),
    "ctc": ModelTask("AutoModelForCTC", "CTC", objectives.ctc, True),
    "audio-classification": ModelTask(
        "AutoModelForAudioClassification",
        "AUDIO_CLASSIFICATION",
        objectives.audio_classification,
        True,
    ),
    "sequence-classification": ModelTask(
        "AutoModelForSequenceClassification",
        "SEQUENCE_CLASSIFICATION",
        objectives.sequence_classification,
        True,
    ),
    "token-classification": ModelTask(
        "AutoModelForTokenClassification",
        "TOKEN_CLASSIFICATION",
        objectives.token_classification,
        True,
    ),
    "question-answering": ModelTask(
        "AutoModelForQuestionAnswering", "QUESTION_ANSWERING", objectives.question_answering, True
    ),
    "embedding": ModelTask("AutoModel", "", objectives.embedding),
}


def infer(config: Any) -> str:
    """The task that the config's `architectures` name, else the usual one for its model type."""
    possible = _possible(config)
    named = (config.architectures or [""])[0]
    for task in possible:
        if task != "embedding" and named in class_names(config, task):
            return task
    if named in class_names(config, "embedding"):
        whole = named in _listed(modeling_auto.MODEL_MAPPING_NAMES, config)
        if not whole:  # One half of a model, as T5EncoderModel is: a head would add the other.
            return "embedding"
        if "masked-lm" in possible and "sequence-classification" in possible:
            return "seq2seq" if "seq2seq" in possible else "sequence-classification"
    elif hasattr(transformers, named) and not named.endswith("ForPreTraining"):
        possible = []
    if not possible:
        raise _no_task(config, f"cannot train a {named or config.model_type} model")
    return possible[0]


def model_class(config: Any, task: str) -> Any:
    """The class that gives this config the head for the task."""
    if reference := remote_classes(config).get(TASKS[task].auto_class):
        return remote_class(reference, config.name_or_path)
    names = class_names(config, task)
    if not names:
        raise _no_task(config, f"a {config.model_type} model has no head for {task}")
    named = (config.architectures or [""])[0]
    return getattr(transformers, named if named in names else names[0])


def _possible(config: Any) -> list[str]:
    return [task for task in TASKS if class_names(config, task)]


def class_names(config: Any, task: str) -> list[str]:
    if remote := remote_classes(config):
        reference = remote.get(TASKS[task].auto_class)
        return [str(reference).rpartition(".")[2]] if reference else []
    if task == "embedding":
        named = [
            name
            for name in config.architectures or []
            if name.endswith(("EncoderModel", "TextModel", "VisionModel"))
            and hasattr(transformers, name)
        ]
        return named + _listed(modeling_auto.MODEL_MAPPING_NAMES, config)
    if task == "image-to-text" and config.model_type != "vision-encoder-decoder":
        return []  # The others need image tokens laid out by a processor of their own.
    return _listed(getattr(modeling_auto, f"MODEL_FOR_{TASKS[task].table}_MAPPING_NAMES"), config)


def _listed(table: dict[str, Any], config: Any) -> list[str]:
    names = table.get(config.model_type, ())
    return [names] if isinstance(names, str) else list(names)


def remote_classes(config: Any) -> dict[str, str]:
    references = getattr(config, "auto_map", None) or {}
    return {key: value for key, value in references.items() if key.startswith("AutoModel")}


def _no_task(config: Any, cause: str) -> InputError:
    others = [task for task in _possible(config) if task != "embedding"]
    choose = f"choose --arg task= from {', '.join(others)}, or " if others else ""
    return InputError(f"{cause}; {choose}write a steplab.Workload with its batch and loss")
