"""Gating on expected-accuracy files, and rewriting them."""

from types import SimpleNamespace

import pytest

from steplab import InputError, Setup
from steplab.check.result import CheckResult
from steplab.compat.expected.command import compare_with_expected, read_expected
from steplab.run.cases.matrix import Matrix
from steplab.run.cases.request import Request
from steplab.run.cases.selection_keys import ModelShard

HEADER = "name,accuracy,graph_breaks\n"


def result(name, status="ok", breaks=None):
    compilation = None if breaks is None else SimpleNamespace(graph_breaks=breaks)
    return CheckResult(workload=name, setup=Setup(), status=status, compilation=compilation)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "expected.csv"


def judge(path, text, results, leaves_out=lambda name: False, update=False):
    if text is not None:
        path.write_bytes(text.encode())
    return compare_with_expected(
        read_expected(path, update=update), results, leaves_out, update=update
    )


@pytest.mark.parametrize(
    ("row", "status", "breaks", "verdict"),
    [
        ("pass,2", "ok", 2, "same"),
        ("pass,2", "ok", None, "same"),
        ("pass,", "ok", 9, "same"),
        ("pass,2", "ok", 3, "worse"),
        ("pass,2", "ok", 1, "better"),
        *(("pass,2", s, 2, "worse") for s in ("wrong", "inconclusive", "unsupported", "skipped")),
        (",2", "wrong", 2, "worse"),
        ("fail_accuracy,2", "wrong", 2, "same"),
        ("fail_accuracy,2", "wrong", 3, "worse"),
        ("fail_accuracy,2", "ok", 2, "better"),
        ("eager_fail_to_run,0", "error", None, "same"),
        ("OOM,0", "timeout", None, "same"),
        ("fail_to_run,0", "ok", 5, "better"),
        ("fail_to_run,0", "wrong", 0, "changed"),
        ("pass_due_to_skip,0", "skipped", None, "same"),
        ("pass_due_to_skip,0", "error", None, "worse"),
    ],
)
def test_verdicts(path, row, status, breaks, verdict):
    found = judge(path, f"{HEADER}a,{row}\nb,pass,0", [result("a", status, breaks), result("b")])
    assert (found.models[0].verdict, found.passed) == (verdict, verdict == "same")


def test_a_new_model_fails_only_if_its_check_does(path):
    assert judge(path, HEADER, [result("a")]).passed
    assert not judge(path, HEADER, [result("a", "inconclusive")]).passed
    assert not judge(path, HEADER, [result("a", "skipped")]).passed


def test_the_worst_case_of_a_model_counts(path):
    results = [result("a", "ok", 3), result("a", "wrong", 1), result("a", "ok", 0)]
    (model,) = judge(path, f"{HEADER}a,pass,3", results).models
    assert (model.status, model.graph_breaks, model.fails) == ("wrong", 3, True)


def test_absent_models(path):
    given = Matrix.read({"workload": ["resnet18", "resnet50"], "exclude": "hf_*"}, str)
    selection, _ = Request(given=given, part=ModelShard(1, 2)).read("check", print)
    names = ["resnet18", "resnet50", "hf_Bert", "simple_gpt_tp_manual", "alexnet", "own.py:net"]
    text = HEADER + "".join(f"{name},pass,0\n" for name in names)
    found = judge(path, text, [result("resnet18")], selection.leaves_out)
    verdicts = [model.verdict for model in found.models]
    assert verdicts == ["same", "left_out", "left_out", "not_built", "missing", "missing"]
    assert not found.passed


def test_rewriting_keeps_what_the_run_did_not_cover(path):
    text = "\ufeffName;accuracy;graph_breaks;why\r\n\r\na;pass;1;=1+1\r\nb;infra_error;0\r\nc;;;x"
    results = [result("a", "wrong", 4), result("b", "error"), result("=d", "inconclusive", 0)]
    assert judge(path, text, results, update=True).passed
    assert path.read_text().splitlines() == [
        "Name;accuracy;graph_breaks;why",
        "",
        "a;fail_accuracy;4;'=1+1",
        "b;infra_error;0",
        "c;;;x",
        "'=d;inconclusive;0;",
    ]
    assert judge(path, None, results, lambda name: name == "c").passed
    assert list(path.parent.iterdir()) == [path]


def test_rewriting_creates_the_file(path):
    judge(path, None, [result("a", "oom"), result("b", "ok", 2)], update=True)
    assert path.read_text() == f"{HEADER}a,OOM,\nb,pass,2\n"
    with pytest.raises(InputError, match="folder is missing"):
        read_expected(path.parent / "none" / "e.csv", update=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,pass,1\n", "lacks the header"),
        ("name,accuracy,graph_break\n", "line 1: unknown column 'graph_break'"),
        (f"{HEADER}\na,pas,1\n", "line 3: unknown accuracy 'pas'; did you mean 'pass'"),
        (f"{HEADER}a,pass,-1\n", "line 2: graph_breaks: expected a whole number"),
        (f"{HEADER}a,pass,1\na,pass,2\n", "line 3: a is in the file twice"),
        (f"{HEADER},pass,1\n", "line 2: the row has no name"),
        (f'{HEADER}a,pass,1,"so\nb,pass,1\n', "quote"),
    ],
)
def test_bad_files(path, text, message):
    with pytest.raises(InputError, match=message):
        judge(path, text, [])


def test_pytorch_s_own_files_survive_a_rewrite(shared, path):
    originals = sorted((shared / "data/dynamo/results/ci_expected_accuracy").glob("*.csv"))
    assert originals
    for original in originals:
        text = original.read_text("utf-8")
        found = judge(path, text, [], update=True)
        assert len(found.models) == len(text.split()) - 1
        assert path.read_text().splitlines() == text.splitlines()
