"""`hf:` on small local configs, one or more for each task."""

import json

import pytest
import torch

from steplab.core.errors import InputError
from steplab.zoo.load import load

STACK = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 32,
}
TEXT = STACK | {"vocab_size": 99, "max_position_embeddings": 24}
VISION = STACK | {"image_size": 16, "patch_size": 8}
PAIR = {
    "d_model": 16,
    "vocab_size": 99,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "decoder_start_token_id": 2,
} | {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 2, "attention_heads": 2, "ffn_dim": 32}.items()
}
ENDS = {"bos_token_id": 97, "eos_token_id": 98}
BASES = {
    "bert": TEXT,
    "roberta": TEXT,
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2, "vocab_size": 99} | ENDS,
    "gpt_neo": {
        "hidden_size": 16,
        "num_layers": 2,
        "num_heads": 2,
        "vocab_size": 99,
        "attention_types": [[["global", "local"], 1]],
    }
    | ENDS,
    "qwen3": TEXT
    | {
        "num_key_value_heads": 1,
        "head_dim": 8,
        "layer_types": ["full_attention"] * 2,
        "torch_dtype": "bfloat16",
    },
    "t5": {
        "d_model": 16,
        "d_kv": 8,
        "d_ff": 32,
        "num_layers": 2,
        "num_heads": 2,
        "vocab_size": 99,
        "decoder_start_token_id": 0,
    },
    "mamba": {"hidden_size": 16, "num_hidden_layers": 2, "state_size": 2, "vocab_size": 99},
    "bart": PAIR,
    "whisper": PAIR | {"num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": 12},
    "vit": VISION,
    "dinov2": VISION,
    "resnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [2, 2]},
    "wav2vec2": STACK
    | {
        "conv_dim": [8, 8],
        "conv_kernel": [40, 40],
        "conv_stride": [40, 40],
        "num_conv_pos_embedding_groups": 2,
    },
    "clip": {"text_config": TEXT | ENDS, "vision_config": VISION},
    "vision-encoder-decoder": {
        "encoder": VISION | {"model_type": "vit"},
        "decoder": PAIR | {"model_type": "trocr"},
    },
}
# The model type, the config's architecture, and the class to expect where that differs.
MODELS = [
    ("gpt2", "GPT2LMHeadModel", None),
    ("gpt2", None, "GPT2LMHeadModel"),
    ("gpt2", "GPT2ForSequenceClassification", None),
    ("gpt_neo", "GPTNeoForCausalLM", None),
    ("qwen3", "Qwen3ForCausalLM", None),
    ("bert", "BertForPreTraining", "BertForMaskedLM"),
    ("bert", "BertModel", "BertForSequenceClassification"),
    ("bert", "BertForTokenClassification", None),
    ("bert", "BertForQuestionAnswering", None),
    ("roberta", "RobertaForMaskedLM", None),
    ("t5", "T5ForConditionalGeneration", None),
    ("t5", "T5EncoderModel", None),
    ("bart", "BartModel", "BartForConditionalGeneration"),
    ("bart", "BartForSequenceClassification", None),
    ("whisper", "WhisperForConditionalGeneration", None),
    ("vit", "ViTForImageClassification", None),
    ("dinov2", "Dinov2Model", "Dinov2ForImageClassification"),
    ("resnet", "ResNetForImageClassification", None),
    ("wav2vec2", "Wav2Vec2ForCTC", None),
    ("wav2vec2", "Wav2Vec2ForSequenceClassification", None),
    ("clip", "CLIPModel", None),
    ("vision-encoder-decoder", "VisionEncoderDecoderModel", None),
]


@pytest.fixture
def write(tmp_path):
    torch.manual_seed(0)

    def write(model_type, architecture=None, **more):
        config = BASES.get(model_type, {}) | {"model_type": model_type} | more
        if architecture:
            config["architectures"] = [architecture]
        (tmp_path / "config.json").write_text(json.dumps(config, indent=1))
        return f"hf:{tmp_path}"

    return write


def mean_loss(workload, model, batch):
    loss = workload.loss(model, batch)
    return loss[0] / loss[1] if isinstance(loss, tuple) else loss


def size(model):
    return sum(p.numel() for p in model.parameters())


@pytest.mark.parametrize(("model_type", "architecture", "expected"), MODELS)
def test_task_is_inferred_and_trains(write, model_type, architecture, expected):
    workload = load(write(model_type, architecture))
    model, batch = workload.model(), workload.batch(3)
    assert type(model).__name__ == (expected or architecture)
    assert model.training
    assert {p.dtype for p in model.parameters()} == {torch.float32}
    assert {len(tensor) for tensor in batch.values()} == {3}
    with torch.autocast("cpu", torch.bfloat16):
        assert mean_loss(workload, model, batch).isfinite()
    optimizer = torch.optim.AdamW(model.eval().parameters(), lr=1e-4)
    before = mean_loss(workload, model, batch)
    before.backward()
    optimizer.step()
    assert mean_loss(workload, model, batch) < before
    wide = {key: t.double() if t.is_floating_point() else t for key, t in batch.items()}
    assert mean_loss(workload, model.double(), wide).dtype == torch.float64


@pytest.mark.parametrize(
    ("model_type", "architecture"), [row[:2] for row in MODELS] + [("mamba", None)]
)
def test_layers_and_lora(write, model_type, architecture):
    name = write(model_type, architecture)
    one, two, three = (size(load(name, {"layers": n}).model()) for n in (1, 2, 3))
    assert two == size(load(name).model())
    assert three - two == two - one > 0
    workload = load(name, {"layers": 3, "lora": 2})
    model = workload.model()
    mean_loss(workload, model, workload.batch(2)).backward()
    trained = {key for key, p in model.named_parameters() if p.grad is not None}
    assert any("lora_B" in key for key in trained)
    assert not any("base_layer" in key for key in trained)


@pytest.mark.parametrize(
    ("model_type", "task", "extra"),
    [
        ("gpt2", "causal-lm", lambda batch: {"labels": batch["input_ids"]}),
        ("bert", "masked-lm", lambda batch: {}),
        ("t5", "seq2seq", lambda batch: {"decoder_input_ids": None}),
        ("bert", "token-classification", lambda batch: {}),
        ("bert", "sequence-classification", lambda batch: {}),
        (
            "bert",
            "question-answering",
            lambda batch: {
                "start_positions": batch["labels"][:, 0],
                "end_positions": batch.pop("labels")[:, 1],
            },
        ),
        ("clip", "contrastive", lambda batch: {"return_loss": True}),
    ],
)
def test_loss_is_transformers_own(write, model_type, task, extra):
    workload = load(write(model_type), {"task": task})
    model, batch = workload.model().eval(), workload.batch(3)
    ours, more = mean_loss(workload, model, batch), extra(batch)
    assert ours.item() == pytest.approx(model(**batch | more).loss.item(), rel=1e-5)


@pytest.mark.parametrize(
    "more", [{"num_labels": 1}, {"num_labels": 3, "problem_type": "multi_label_classification"}]
)
def test_regression_and_multi_label_losses(write, more):
    workload = load(write("bert", "BertForSequenceClassification", **more))
    model, batch = workload.model().eval(), workload.batch(3)
    theirs = model(batch["input_ids"], labels=batch["labels"].float()).loss
    assert workload.loss(model, batch).item() == pytest.approx(theirs.item(), rel=1e-5)


def test_special_tokens_are_never_drawn(write):
    tokens = load(write("gpt2", pad_token_id=5)).batch(64)["input_ids"]
    assert set(tokens.flatten().tolist()) == set(range(97)) - {5}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_checkpoint_loads_in_fp32_whatever_the_encoding(write, tmp_path, encoding):
    saved = load(write("gpt2")).model().bfloat16()
    saved.save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    config = tmp_path / "config.json"
    config.write_bytes(config.read_text().replace("\n", "\r\n").encode(encoding))
    model = load(f"hf:{config}", {"pretrained": True}).model()
    assert model.training
    torch.testing.assert_close(model.state_dict(), saved.float().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("pretrained", [False, True])
def test_image_size(write, tmp_path, pretrained):
    name = write("vit")
    load(name).model().save_pretrained(tmp_path)
    workload = load(name, {"image_size": 32, "pretrained": pretrained})
    batch = workload.batch(2)
    assert batch["pixel_values"].shape == (2, 3, 32, 32)
    assert workload.loss(workload.model(), batch).isfinite()


def test_pickled_checkpoint_is_refused(write, tmp_path):
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(InputError, match=r"needs model\.safetensors"):
        load(write("gpt2"), {"pretrained": True})


@pytest.mark.parametrize(
    ("model", "more", "arg", "message"),
    [
        (["bret"], {}, {}, "did you mean 'bert'"),
        (["bert"], {"hidden_size": "wide"}, {}, "not valid.*hidden_size"),
        (["bert"], {"architectures": "BertModel"}, {}, "list of names"),
        (["bert", "BertForMultipleChoice"], {}, {}, "task= from masked-lm"),
        (["segformer", "SegformerForSemanticSegmentation"], {}, {}, "cannot train"),
        (["gpt2"], {}, {"task": "masked_lm"}, "no head for masked-lm"),
        (["gpt2"], {}, {"task": "casual-lm"}, "did you mean 'causal-lm'"),
        (["roberta"], {}, {"seq_len": 23}, "22 positions"),
        (["reformer"], {}, {"seq_len": 128}, "must be 4096"),
        (["whisper"], {}, {"seq_len": 13}, "12 positions"),
        (["vit"], {}, {"seq_len": 8}, "takes no text"),
        (["gpt_neo"], {}, {"attention": "sdpa"}, "attention=eager"),
    ],
)
def test_refusals(write, model, more, arg, message):
    with pytest.raises(InputError, match=message):
        load(write(*model, **more), arg)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not valid JSON"),
        (b"\x80\x81", "not valid JSON"),
        (b"[]", "object"),
        (b"{}", "model_type"),
    ],
)
def test_unreadable_config(tmp_path, content, message):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load(f"hf:{tmp_path}/config.json")


def test_remote_code_runs_only_with_consent(write, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "cache")
    )
    monkeypatch.syspath_prepend(tmp_path / "cache")
    (tmp_path / "cache").mkdir()
    (tmp_path / "own.py").write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "from transformers import GPT2Config, GPT2LMHeadModel\n"
        "class OwnConfig(GPT2Config):\n    model_type = 'own'\n"
        "class OwnLM(GPT2LMHeadModel):\n    config_class = OwnConfig\n"
    )
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnLM"}
    name = write("own", "OwnLM", auto_map=classes, **BASES["gpt2"])
    with pytest.raises(InputError, match="trust_remote_code=true"):
        load(name)
    assert not (tmp_path / "ran").exists()
    workload = load(name, {"trust_remote_code": True})
    model = workload.model()
    assert type(model).__name__ == "OwnLM"
    assert mean_loss(workload, model, workload.batch(2)).isfinite()


@pytest.mark.slow
@pytest.mark.parametrize(("lora", "trained"), [(0, 81_912_576), (8, 6 * 8 * (768 + 2304))])
def test_real_checkpoint_knows_english(lora, trained):
    workload = load("hf:distilbert/distilgpt2", {"pretrained": True, "lora": lora})
    model = workload.model().eval()
    assert sum(p.numel() for p in model.parameters() if p.requires_grad) == trained
    tokens = torch.tensor([[464, 1578, 1829, 286, 2253]])  # "The United States of America"
    total, count = workload.loss(model, {"input_ids": tokens[:, :-1], "labels": tokens[:, 1:]})
    assert total / count < 5  # Random weights give about 11.
