"""Git repositories for the tests of bisect."""

import subprocess

IDENTITY = ("-c", "user.name=A Tester", "-c", "user.email=tester@example.com")

WORKLOAD = """
import torch, steplab
from lab import ops

def workload():
    return steplab.Workload(
        model=lambda: torch.nn.Linear(4, 4),
        batch=lambda n: torch.randn(n, 4),
        loss=lambda model, batch: ops.Square.apply(model(batch)).mean(),
        optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.01),
    )

def backend(graph, inputs):
    return lambda *args: [ops.Copy.apply(out) for out in graph(*args)]
"""


def ops(sleep="0.001", factor="1", extra=""):
    """Another `factor` spoils the gradients of the workload's `backend`."""
    return f"""
import time, torch
{extra}
class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        time.sleep({sleep})
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * x * 2

class Copy(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: grad * {factor})
"""


class Repo:
    def __init__(self, root):
        self.root, self.count = root, 0
        root.mkdir(parents=True, exist_ok=True)
        self.git("init", "-q", "-b", "main")

    def git(self, *words, input=None):
        command = ["git", *IDENTITY, "-c", "protocol.file.allow=always", *map(str, words)]
        done = subprocess.run(command, cwd=self.root, input=input, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def write(self, files):
        for name, text in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(text)

    def commit(self, subject="Take a note", files=None):
        self.count += 1
        self.write({f"notes/{self.count}": subject} if files is None else files)
        self.git("add", "-A")
        self.git("commit", "-q", "-m", subject)
        return self.git("rev-parse", "HEAD")

    def merge(self, branch):
        self.git("merge", "-q", "--no-ff", "--no-edit", branch)
        return self.git("rev-parse", "HEAD")

    def snapshot(self):
        """Every file with its time, those under .git too."""
        files = (path for path in self.root.rglob("*") if path.is_file())
        return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}
