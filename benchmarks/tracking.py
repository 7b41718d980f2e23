"""Checks that `nightly`, `compare` and `bisect` find two bad commits in a scratch repository.

    python benchmarks/tracking.py [FOLDER] [--repeats N]

Ten nights run on one commit. Then twelve commits land, of which one slows an operator and another
breaks a compiler backend's gradient. Give FOLDER to keep the repository and its store.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from common import STEPLAB, show

QUIET_NIGHTS = 10
OPERATOR = "aten::cumsum"

MODELS = """
import torch, steplab
from lab import mixing

class Net(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.one, self.two = torch.nn.Linear(256, 256), torch.nn.Linear(256, 256)
        self.layer = layer

    def forward(self, x):
        return self.two(self.layer(self.one(x)))

def _workload(layer):
    return steplab.Workload(
        model=lambda: Net(layer),
        batch=lambda n: torch.randn(n, 256),
        loss=lambda model, x: model(x).square().mean(),
        optimizer=lambda parameters: torch.optim.SGD(parameters, lr=1e-4),
        default_batch=256,
    )

def mixer():
    return _workload(mixing.running_mean)

def gate():
    return _workload(torch.nn.functional.silu)
"""
MIXING = """
import torch

def running_mean(x):
    with torch.no_grad():
        for _ in range({repeats}):
            x.cumsum(1)
    return x.cumsum(1) / torch.arange(1, x.shape[1] + 1)
"""
BACKEND = """
import torch

class Dense(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.{layout}

def dense(graph, inputs):
    return lambda *args: [Dense.apply(out) for out in graph(*args)]
"""
SWEEP = """
budget = 1
device = "cpu"
threads = 1

[[matrix]]
workload = "models.py:mixer"

[[matrix]]
workload = "models.py:gate"
compile = "lab/backend.py:dense"
"""


class ScratchProject:
    def __init__(self, root: Path) -> None:
        self.root = root
        (root / "lab").mkdir(parents=True)
        self.git("init", "-q")
        files = {"models.py": MODELS, "sweep.toml": SWEEP, "lab/__init__.py": ""}
        files |= {"lab/mixing.py": MIXING.format(repeats=0)}
        files |= {"lab/backend.py": BACKEND.format(layout="contiguous()")}
        self.commit("Begin", files | {".gitignore": "steplab-results\n__pycache__\n"})

    def git(self, *words: str) -> str:
        command = ["git", "-c", "user.name=Tester", "-c", "user.email=t@example.com", *words]
        return subprocess.check_output(command, cwd=self.root, text=True).strip()

    def commit(self, subject: str, files: dict[str, str]) -> str:
        for name, text in files.items():
            (self.root / name).write_text(text)
        self.git("add", "-A")
        self.git("commit", "-q", "-m", subject)
        return self.git("rev-parse", "HEAD")

    def steplab(self, *words: str) -> tuple[int, dict]:
        command = [STEPLAB, *words, "--json"]
        done = subprocess.run(command, cwd=self.root, stdout=subprocess.PIPE, check=False)
        return done.returncode, json.loads(done.stdout)

    def commit_faults(self, repeats: int) -> tuple[str, str]:
        planted = {
            2: ("Sum again", {"lab/mixing.py": MIXING.format(repeats=repeats)}),
            5: ("Rename a module", {"lab/__init__.py": "from lab import renamed"}),
            6: ("Mend the import", {"lab/__init__.py": ""}),
            8: ("Halve a gradient", {"lab/backend.py": BACKEND.format(layout="mul(0.5)")}),
        }
        ids = [self.commit(*planted.get(n, (f"Note {n}", {"NOTES": str(n)}))) for n in range(12)]
        return ids[2], ids[8]


def track(root: Path, repeats: int) -> bool:
    lab, verdicts = ScratchProject(root), []

    def verdict(name: str, figure: object, met: object) -> None:
        show(name, str(figure), bool(met))
        verdicts.append(bool(met))

    quiet = [lab.steplab("nightly", "sweep.toml") for _ in range(QUIET_NIGHTS)]
    raised = sum(bool(status or night["changes"]) for status, night in quiet)
    verdict("unchanged nights that raise anything", f"{raised} of {len(quiet)}", not raised)
    pairs = list(itertools.pairwise(night["run"] for _, night in quiet))
    called = sum(lab.steplab("compare", *pair)[0] for pair in pairs)
    verdict("compare fails on unchanged nights", f"{called} of {len(pairs)}", not called)

    slow, wrong = lab.commit_faults(repeats)
    status, night = lab.steplab("nightly", "sweep.toml")
    failing = {(c["workload"], c["metric"]): c for c in night["changes"] if c["failing"]}
    slower = failing.get(("models.py:mixer", "time"))
    broken = failing.get(("models.py:gate", "status"))
    verdict("the slowdown is flagged", slower and slower["text"], slower and status == 1)
    names = [each["name"] for each in slower["explanation"]["operators"]] if slower else []
    verdict("its operator is named first", names, names[:1] == [OPERATOR])
    is_wrong = broken and broken["status_after"] == "wrong"
    verdict("the gradient is flagged", broken and broken["text"], is_wrong)
    compared = [case["verdict"] for case in lab.steplab("compare")[1]["cases"]]
    verdict("compare sees both", compared, compared == ["fails", "slower"])

    for name, change, planted in (("slow", slower, slow), ("wrong", broken, wrong)):
        found = lab.steplab("bisect", change["id"])[1] if change else {}
        commit = found.get("first_bad") or {}
        figure = f"{commit.get('subject')}, in {len(found.get('tested', []))} tests"
        verdict(f"bisect finds the {name} commit", figure, commit.get("id") == planted)
    return all(verdicts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?")
    parser.add_argument("--repeats", type=int, default=30, help="of the slowed operator")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        met = track(Path(options.folder or folder).resolve(), options.repeats)
    sys.exit(0 if met else 1)
