"""The tutorial's commands, as they stand on its page."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def commands():
    page = (ROOT / "docs" / "tutorial.md").read_text("utf-8").replace("\\\n", " ")
    lines = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).splitlines()
    return [shlex.split(line)[1:] for line in lines]


@pytest.fixture
def examples(cli):
    shutil.copytree(ROOT / "examples", cli.folder, dirs_exist_ok=True)
    return cli


@pytest.mark.slow
def test_the_whole_story(examples):
    printed = {words[0]: examples(*words).stdout for words in commands()}
    assert re.search(r"data load", printed["profile"])
    assert "steplab bench bytes_lm.py:workload" in printed["plan"]
    assert "bytes_lm.py" in (examples.folder / printed["report"].split()[-1]).read_text("utf-8")
    assert [run["command"] for run in examples.json("runs")["runs"]].count("nightly") == 3
