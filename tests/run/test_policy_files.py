"""Reading policy files: what is refused, what is remarked on, and PyTorch's own files."""

import random
import re

import pytest

from steplab import InputError
from steplab.run.cases.pytorch_names import SUITE_OF
from steplab.run.policy.file import PolicyFile
from steplab.run.policy.policies import Policy

SAMPLE = """\
# A comment
batch_size:
  training:
    resnet18: 3
very_slow: &VERY_SLOW
  - hf_GPT2
nothing: &NOTHING
slow:
  - *VERY_SLOW
  - *NOTHING
  - ~
  - hf_Bert  # 334s
skip:
  all:
  device:
    cpu: [resnet50]
    cuda: []
""".replace("nothing", "detectron2_models")
RULES = {
    "resnet18": ["batch_size.training"],
    "hf_GPT2": ["very_slow", "slow"],
    "hf_Bert": ["slow"],
    "resnet50": ["skip.device.cpu"],
}
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(80))


@pytest.fixture
def write(tmp_path):
    def write(text, name="p.yaml", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return str(tmp_path / name)

    return write


def keys_by_model(path):
    return {name: [rule.key for rule in rules] for name, rules in PolicyFile(path).rules.items()}


def remarks(path, checking=True, pytorch_rule=True):
    said = []
    Policy([str(path)], fast=False).review([], said.append, checking, pytorch_rule)
    return said


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (SAMPLE, "utf-8"),
        (f"```yaml\n{SAMPLE}```", "utf-8"),
        (SAMPLE.replace("\n", "\t\r\n"), "utf-16"),
        (SAMPLE.replace("  ", "\u00a0\u00a0"), "utf-8-sig"),
    ],
)
def test_aliases_nulls_and_encodings(write, text, encoding):
    assert keys_by_model(write(text, encoding=encoding)) == RULES


def test_merged_keys_give_way_to_those_written(write):
    text = "batch_size:\n  training: &t {dlrm: 2, sam: 3}\n  inference: {sam: 5, <<: *t}\n"
    rules = PolicyFile(write(text)).rules
    assert [[rule.value for rule in rules[name]] for name in ("dlrm", "sam")] == [[2, 2], [3, 5]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (re.sub(r"(?m)^ +", "", SAMPLE), "line 3: .*lost its indentation.*benchmarks/dynamo/"),
        (re.sub(r"(?m)^ +", " ", SAMPLE), "line 4: .*lost its indentation"),
        ("skip:\nall:\n- resnet18\n", "lost its indentation"),
        ("slow: [a]\nskip:\nslow: [b]\n", "line 3: duplicate key 'slow'; it is also on line 1"),
        ("batch_size:\n  training:\n    dlrm: 1\n    dlrm: 2\n", "line 4: duplicate key 'dlrm'"),
        (BOMB, r"line \d+: with its aliases"),
        ("slow: &a [*a]\n", "line 1: an alias refers to itself"),
        ("slow: *a\n", "line 1 .*undefined alias"),
        ("\nslow: !!python/object/apply:builtins.list [[a]]\n", "line 2: the tag '!!python/"),
        ("skip:\n\tall: []\n", "line 2 .*tab"),
        ("slow: " + "[" * 2000, "nested too deeply"),
        ("slow: resnet18\n", "line 1: slow holds a list"),
        ("slow:\n  - resnet18: 4\n", "line 2: slow holds names alone"),
        ("skip:\n  - resnet18\n", "line 2: skip holds keys such as 'all'"),
        ("- resnet18\n", "line 1: a policy holds keys"),
        ("batch_size:\n  divisors: [a]\n", "line 2: .*name: number"),
        ("batch_size:\n  divisors:\n    a: 0\n", "line 3: .*whole number from 1"),
        ("skp:\n  all: [a]\n", "did you mean 'skip'"),
    ],
    ids=lambda value: value[:20],
)
def test_refusals_name_the_cause_and_the_line(write, text, message):
    with pytest.raises(InputError, match=message):
        PolicyFile(write(text))


def test_warnings_about_unknown_and_unused_entries(write):
    text = "slow: [resnet81, zzzz, qqqq, yolov3]\nskip:\n  devices: []\n  control_flow: [sam]\n"
    key, idle, typo, unrelated = remarks(write(text))
    assert key.endswith("line 3: unknown key 'skip.devices'; did you mean 'skip.device'?")
    assert "no effect here: skip.control_flow (steplab does not run AOTInductor)" in idle
    assert typo.endswith("line 1: unknown model 'resnet81'; did you mean 'resnet18'?")
    assert unrelated.endswith("unknown models: zzzz, qqqq")


def test_tolerances_have_no_effect_under_the_default_rule(write):
    path = write("tolerance:\n  higher: [resnet18]\n")
    assert remarks(path) == []
    assert "tolerance.higher (for check --rule pytorch)" in remarks(path, pytorch_rule=False)[0]


def test_the_kind_is_told_by_name_and_else_by_keys(write):
    shared_key = "tolerance:\n  higher_training: [a]\n"
    assert PolicyFile(write(shared_key, "my_timm_models.yaml")).kinds == ("timm",)
    assert PolicyFile(write(shared_key + "only_fp32: []\n")).kinds == ("huggingface",)
    assert PolicyFile(write(shared_key)).kinds == ("huggingface", "timm")


def test_damaged_files_are_read_or_refused(write):
    rng = random.Random(0)
    pieces = [*"\n\t :-[]{}&*!|>'\"#?%,\x01\x85é", "<<: ", "*VERY_SLOW", "---\n", '"\\UFFFFFFFF"']
    refused = 0
    for _ in range(600):
        text = SAMPLE
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(text))
            text = text[:at] + rng.choice(pieces) + text[at + rng.choice((0, 1, 6)) :]
        try:
            PolicyFile(write(text))
        except InputError as error:
            assert "p.yaml" in str(error)
            refused += 1
    assert 100 < refused < 600


def test_pytorch_s_own_files(shared, write):
    paths = sorted((shared / "data" / "dynamo").glob("*/*.yaml"))
    assert len(paths) >= 5
    for path in paths:
        text, said = path.read_text("utf-8"), remarks(path)
        assert not any("unknown key" in remark for remark in said)
        assert len(said) <= 6, said
        assert PolicyFile(write(text)).kinds == (path.stem.removesuffix("_models"),)
        if path.stem == "torchbench":
            assert any("'shufflenetv2_x1_0'; did you mean 'shufflenet_v2_x1_0'" in r for r in said)
        with pytest.raises(InputError, match="lost its indentation"):
            PolicyFile(write(re.sub(r"(?m)^ +", "", text)))


def test_every_name_of_torchbench_is_known(shared):
    rows = (shared / "reference" / "torchbench-models.csv").read_text("utf-8").splitlines()[1:]
    ours = {name for name, suite in SUITE_OF.items() if suite == "torchbench"}
    assert ours >= {row.split(",")[0] for row in rows}
