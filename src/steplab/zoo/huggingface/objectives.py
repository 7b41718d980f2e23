"""The batch and the loss of each task.

Losses are computed here from the logits. The losses in transformers return a mean, which gradient
accumulation would weight wrongly. They also cast to fp32, which would spoil a run in fp64.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from steplab.core.errors import InputError
from steplab.zoo.huggingface.inputs import InputMaker, Sampler
from steplab.zoo.losses import IGNORE, class_loss, token_loss, widened

Batch = dict[str, Tensor]
Loss = Tensor | tuple[Tensor, Tensor | float]

_MASKED_SHARE = 0.15
_TRANSCRIPT_LENGTH = 48


class TaskObjective(NamedTuple):
    """The part of a Workload that depends on the task."""

    batch: Callable[[int], Batch]
    loss: Callable[[Any, Batch], Loss]


def causal_lm(inputs: InputMaker, chunked: Callable[..., Any] | None = None) -> TaskObjective:
    """`chunked` is a `ChunkedLoss`, to use in place of the model's own logits."""
    text = inputs.text(shortest=2)
    config = inputs.config.get_text_config()
    balance = getattr(config, "router_aux_loss_coef", 0.0)

    def batch(n: int) -> Batch:
        tokens = text(n)
        # Shift the labels, because shifting the logits would copy them.
        return {"input_ids": tokens, "labels": F.pad(tokens[:, 1:], (0, 1), value=IGNORE)}

    def with_routing(output: Any, total: Tensor, count: Tensor) -> Loss:
        if isinstance(routing := getattr(output, "aux_loss", None), Tensor):
            total = total + balance * widened(routing) * count
        return total, count

    def score(output: Any, labels: Tensor) -> Loss:
        return with_routing(output, *token_loss(output.logits, labels))

    if chunked is None:
        return _objective(inputs, batch, score)
    options = inputs.options

    def loss(model: Any, batch: Batch) -> Loss:
        arguments = {key: value for key, value in batch.items() if key != "labels"}
        output, total = chunked(model, arguments | options, batch["labels"])
        return with_routing(output, total, (batch["labels"] != IGNORE).sum())

    return TaskObjective(batch, loss)


def masked_lm(inputs: InputMaker) -> TaskObjective:
    text = inputs.text()
    config = inputs.config.get_text_config()
    # The true mask token is in the tokenizer, which is not read. Any fixed token will do.
    mask_token = getattr(config, "mask_token_id", None) or config.vocab_size // 2

    def batch(n: int) -> Batch:
        tokens = text(n)
        draws = torch.rand(tokens.shape)
        masked = (draws < _MASKED_SHARE) | (draws == draws.amin(dim=1, keepdim=True))
        return {
            "input_ids": tokens.masked_fill(masked, mask_token),
            "labels": tokens.masked_fill(~masked, IGNORE),
        }

    return _objective(inputs, batch, _score_tokens)


def seq2seq(inputs: InputMaker) -> TaskObjective:
    return _decoding(inputs, "input_ids", inputs.text())


def speech_seq2seq(inputs: InputMaker) -> TaskObjective:
    return _decoding(inputs, *inputs.audio())


def image_to_text(inputs: InputMaker) -> TaskObjective:
    return _decoding(inputs, "pixel_values", inputs.images())


def sequence_classification(inputs: InputMaker) -> TaskObjective:
    return _classification(inputs, "input_ids", inputs.text(ends_with_eos=True))


def image_classification(inputs: InputMaker) -> TaskObjective:
    return _classification(inputs, "pixel_values", inputs.images())


def audio_classification(inputs: InputMaker) -> TaskObjective:
    return _classification(inputs, *inputs.audio())


def token_classification(inputs: InputMaker) -> TaskObjective:
    text, classes = inputs.text(), inputs.config.num_labels

    def batch(n: int) -> Batch:
        tokens = text(n)
        return {"input_ids": tokens, "labels": torch.randint(classes, tokens.shape)}

    return _objective(inputs, batch, _score_tokens)


def question_answering(inputs: InputMaker) -> TaskObjective:
    text = inputs.text(shortest=2)

    def batch(n: int) -> Batch:
        tokens = text(n)
        return {"input_ids": tokens, "labels": torch.randint(tokens.shape[1], (n, 2)).sort().values}

    def score(output: Any, span: Tensor) -> Loss:
        return class_loss(torch.stack([output.start_logits, output.end_logits], dim=-1), span)

    return _objective(inputs, batch, score)


def ctc(inputs: InputMaker) -> TaskObjective:
    name, audio = inputs.audio()
    vocabulary, blank = inputs.config.vocab_size, inputs.config.pad_token_id or 0

    def batch(n: int) -> Batch:
        labels = torch.randint(vocabulary - 1, (n, _TRANSCRIPT_LENGTH))
        return {name: audio(n), "labels": labels + (labels >= blank)}

    def score(output: Any, labels: Tensor) -> Loss:
        n, frames, _ = output.logits.shape
        labels = labels[:, : max(1, frames // 2)]  # An alignment exists even if all labels repeat.
        scores = widened(output.logits).log_softmax(dim=-1).transpose(0, 1)
        lengths: Any = ([frames] * n, [labels.shape[1]] * n)
        return F.ctc_loss(scores, labels, lengths[0], lengths[1], blank, "sum"), labels.numel()

    return _objective(inputs, batch, score)


def contrastive(inputs: InputMaker) -> TaskObjective:
    text, images = inputs.text(ends_with_eos=True), inputs.images()
    sigmoid = inputs.config.model_type.startswith("siglip")

    def score(output: Any, _: None) -> Loss:
        logits = widened(output.logits_per_text)
        pairs = torch.arange(len(logits), device=logits.device)
        if sigmoid:
            signed = torch.where(pairs[:, None] == pairs, logits, -logits)
            return -F.logsigmoid(signed).sum(dim=1).mean()
        return (class_loss(logits, pairs) + class_loss(logits.T, pairs)) / 2

    return _objective(inputs, lambda n: {"input_ids": text(n), "pixel_values": images(n)}, score)


def embedding(inputs: InputMaker) -> TaskObjective:
    """Pulls the pooled output toward a teacher's vector, for encoders that have no head."""
    name, width = inputs.model_class.main_input_name, getattr(inputs.config, "hidden_size", None)
    if name not in ("input_ids", "pixel_values") or not width:
        raise InputError(f"cannot tell the inputs and outputs of {inputs.model_class.__name__}")
    draw = inputs.text(ends_with_eos=True) if name == "input_ids" else inputs.images()

    def score(output: Any, teacher: Tensor) -> Loss:
        pooled = getattr(output, "pooler_output", None)
        pooled = output.last_hidden_state.mean(dim=1) if pooled is None else pooled
        return F.mse_loss(widened(pooled), widened(teacher))

    return _objective(inputs, lambda n: {name: draw(n), "labels": torch.randn(n, width)}, score)


def _decoding(inputs: InputMaker, name: str, source: Sampler) -> TaskObjective:
    text = inputs.text()
    start = getattr(inputs.config, "decoder_start_token_id", None) or 0
    start = min(start, inputs.config.get_text_config().vocab_size - 1)

    def batch(n: int) -> Batch:
        labels = text(n)
        shifted = F.pad(labels[:, :-1], (1, 0), value=start)
        return {name: source(n), "decoder_input_ids": shifted, "labels": labels}

    return _objective(inputs, batch, _score_tokens)


def _classification(inputs: InputMaker, name: str, draw: Sampler) -> TaskObjective:
    classes, problem = inputs.config.num_labels, inputs.config.problem_type
    if classes < 1:
        raise InputError("the config has no labels to classify into")
    regression = classes == 1 or problem == "regression"
    several = problem == "multi_label_classification"

    def batch(n: int) -> Batch:
        if several:
            return {name: draw(n), "labels": torch.randint(2, (n, classes))}
        labels = torch.randn(n, classes) if regression else torch.randint(classes, (n,))
        return {name: draw(n), "labels": labels}

    def score(output: Any, labels: Tensor) -> Loss:
        logits = widened(output.logits)
        if several:
            return F.binary_cross_entropy_with_logits(logits, labels.to(logits.dtype))
        return F.mse_loss(logits, widened(labels)) if regression else class_loss(logits, labels)

    return _objective(inputs, batch, score)


def _score_tokens(output: Any, labels: Tensor) -> Loss:
    return token_loss(output.logits, labels)


def _objective(
    inputs: InputMaker, batch: Callable[[int], Batch], score: Callable[[Any, Any], Loss]
) -> TaskObjective:
    options = inputs.options

    def loss(model: Any, batch: Batch) -> Loss:
        arguments = {key: value for key, value in batch.items() if key != "labels"}
        return score(model(**arguments, **options), batch.get("labels"))

    return TaskObjective(batch, loss)
