"""Naming a workload, and what is said when the name or an argument is wrong."""

import subprocess
import sys

import pytest

from steplab.core.errors import InputError
from steplab.zoo import catalogue
from steplab.zoo.load import load

OWN = """
import steplab

def make(label):
    return steplab.Workload(model=list, batch=list, loss=max, name=str(label))

def plain(width=4): return make(width)
def sized(size="full"): return make(size)
def numeric(size=32): return make(size)
def needs(depth): return make(depth)
def anything(**options): return make(options)
def typed(rate: float, bias=True, tag="x", width=4): return make((rate, bias, tag, width))
def wrong(): return 3
def broken(): raise TypeError("mine")
ready = steplab.Workload(model=list, batch=list, loss=max, name="ready")
number = 7
"""


@pytest.fixture(autouse=True)
def own_file(tmp_path, monkeypatch):
    (tmp_path / "zoo_own.py").write_text(OWN)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("zoo_own", None)


@pytest.mark.parametrize(
    ("name", "arg", "size", "label"),
    [
        ("zoo_own.py:plain", {}, "tiny", "4"),
        ("zoo_own.py:plain", {"width": 9}, "full", "9"),
        ("zoo_own:plain", {"width": 9}, "full", "9"),
        ("zoo_own.py:sized", {}, "tiny", "tiny"),
        ("zoo_own.py:sized", {}, "full", "full"),
        ("zoo_own.py:numeric", {}, "tiny", "32"),
        ("zoo_own.py:anything", {"a": 1}, "tiny", "{'a': 1}"),
        ("zoo_own.py:ready", {}, "tiny", "ready"),
        (
            "zoo_own.py:typed",
            {"rate": "0.5", "bias": "false", "tag": "7", "width": "auto"},
            "full",
            "(0.5, False, '7', 'auto')",
        ),
    ],
)
def test_own_workload_gets_its_arguments(name, arg, size, label):
    assert load(name, arg, size).name == label


def test_a_suffix_may_be_in_capitals(tmp_path):
    (tmp_path / "zoo_own.py").rename("OWN.PY")
    assert load("OWN.PY:plain").name == "4"


def test_own_exception_passes_unchanged():
    with pytest.raises(TypeError, match=r"^mine$"):
        load("zoo_own.py:broken")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet5", "did you mean 'resnet50'"),
        ("hf_bert", "did you mean 'hf_Bert'"),
        ("", "unknown workload"),
        ("torchvison:resnet18", "did you mean 'torchvision:resnet18'"),
        ("huggingface:org/model", "did you mean 'hf:org/model'"),
        ("org/model", "did you mean 'hf:org/model'"),
        ("timm:", "names no model"),
        ("zoo_own.py", "zoo_own.py:workload"),
        ("zoo_own.py:", "zoo_own.py:workload"),
        ("zoo_onw.py:plain", "did you mean 'zoo_own.py'"),
        ("absent_package.models:plain", "no module"),
    ],
)
def test_name_is_refused_without_loading(name, message):
    with pytest.raises(InputError, match=message):
        catalogue.check_name(name)


@pytest.mark.parametrize(
    ("name", "arg", "message"),
    [
        ("zoo_own.py:plain", {"widht": 1}, "did you mean 'width'"),
        ("zoo_own.py:needs", {}, "--arg depth="),
        ("zoo_own.py:wrong", {}, "must return a steplab.Workload, not int"),
        ("zoo_own.py:number", {}, "not int"),
        ("zoo_own.py:ready", {"width": 1}, "takes no arguments"),
        ("torchvision:resnet51", {}, "did you mean 'resnet50'"),
        ("torchvision:vit_b_16", {"image_size": 100}, "multiple of 16"),
        ("torchvision:inception_v3", {"image_size": 224}, "at least 299"),
        ("timm:convnext_tyni", {}, "did you mean 'convnext_tiny'"),
        ("timm:resnet18.a1_in1", {}, "did you mean 'a1_in1k'"),
        ("timm:vit_tiny_patch16_224", {"image_size": 8}, "at least 16"),
        ("resnet18", {"image_size": 0}, "image_size: expected a whole number from 1"),
        ("resnet18", {"image_size": True}, "image_size: expected a whole number"),
        ("resnet18", {"blocks": 1}, "unknown argument 'blocks'"),
        ("hf_Bert", {"seqlen": 8}, "did you mean 'seq_len'"),
        ("hf_Bert", {"seq_len": 513}, "512 positions"),
        ("hf_Bert", {"attention": "foo"}, "eager, sdpa"),
        ("hf_Bert", {"image_size": 32}, "takes no images"),
        ("hf_GPT2", {"seq_len": 1}, "at least 2"),
        ("bert_pretraining", {"seq_len": 513}, "512 positions"),
        ("hf:absent/config.json", {}, "no file or folder"),
        ("hf:not an id", {}, "not a file, a folder or a hub id"),
        ("hf:.", {}, "cannot read .*config.json"),
    ],
)
def test_bad_input_names_its_cause(name, arg, message):
    with pytest.raises(InputError, match=message):
        load(name, arg)


def test_which_workloads_have_sizes():
    sized = ["resnet18", "zoo_own.py:sized", "zoo_own:sized"]
    single = ["timm:resnet18", "hf:a/b", "zoo_own.py:plain", "zoo_own.py:ready"]
    assert [name for name in sized + single if catalogue.has_sizes(name)] == sized


def test_catalogue_needs_no_torch():
    script = (
        "import sys; from steplab.zoo import catalogue as c\n"
        "for name in [*c.entries(), 'timm:x', 'torch.nn:Linear', 'zoo_own.py:plain']:\n"
        "    c.check_name(name), c.modules_for(name), c.has_sizes(name)\n"
        "print('torch' in sys.modules, c.modules_for('resnet18'), c.modules_for('a.py:b'))"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.strip() == "False ['steplab.zoo.vision'] []"
