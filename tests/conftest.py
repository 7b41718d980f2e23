import gc
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

WORKLOADS = Path(__file__).parent / "workloads"
SHARED = Path(__file__).parents[2] / "shared"
# Tests run side by side, and threads that spin while they wait would take each other's cores.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# A shell's background job ignores Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


class Cli:
    """Runs the real command in a folder of its own. `@name.py` is a file in tests/workloads."""

    def __init__(self, folder):
        self.folder = folder

    def command(self, *args):
        words = [str(arg).replace("@", f"{WORKLOADS}/", str(arg).startswith("@")) for arg in args]
        return [sys.executable, "-P", "-m", "steplab", *words]

    def __call__(self, *args, status=0, env=None):
        done = subprocess.run(
            self.command(*args),
            cwd=self.folder,
            env=os.environ | {"COLUMNS": "80"} | (env or {}),
            capture_output=True,
            text=True,
            timeout=900,
        )
        assert done.returncode == status, _failures(done)
        assert "Traceback" not in done.stderr
        return done

    def json(self, *args, **kwargs):
        end = args.index("--") if "--" in args else len(args)
        return json.loads(self(*args[:end], "--json", *args[end:], **kwargs).stdout)

    def results(self, *args, **kwargs):
        return self.json(*args, **kwargs)["results"]

    def refusal(self, *args):
        """The one message that bad input gets."""
        done = self(*args, status=2)
        assert done.stdout == ""
        assert len(done.stderr.splitlines()) == 1, done.stderr
        return done.stderr

    def start(self, *args):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(self.command(*args), cwd=self.folder, text=True, **pipes)

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text.replace("@", f"{WORKLOADS}/"))
        return name


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Tests neither read nor change the timings and profiles of whoever runs them."""
    os.environ["STEPLAB_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def seeded_torch(request):
    """The tests of training draw the same numbers, whichever tests ran before them."""
    if not {"train", "zoo"}.isdisjoint(request.path.relative_to(WORKLOADS.parent).parts):
        import torch

        torch.manual_seed(0)


@pytest.fixture(scope="session")
def calibrated(own_cache, tmp_path_factory):
    """The file of a quick profile of the CPU, which every later local prediction finds."""
    cli = Cli(tmp_path_factory.mktemp("calibrate"))
    return Path(cli.json("calibrate", "--quick", "--device", "cpu")["path"])


@pytest.fixture
def cli(tmp_path):
    return Cli(tmp_path)


@pytest.fixture(scope="module")
def module_cli(tmp_path_factory):
    """For tests that look at one run from several sides."""
    return Cli(tmp_path_factory.mktemp("cli"))


@pytest.fixture(scope="session")
def preloaded(tmp_path_factory):
    """Variables under which `python` and `torchrun` start at once. See preloaded_python.py."""
    folder = tmp_path_factory.mktemp("bin")
    command = [sys.executable, Path(__file__).with_name("preloaded_python.py"), folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        server.stdout.readline()
        yield {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
        server.kill()


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the folder of public data beside the checkout")
    return SHARED


@pytest.fixture(scope="module")
def browser():
    """Playwright's handle on the chromium on PATH. Its own download is never used."""
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("needs chromium on PATH (apt-get install chromium)")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=path)
        yield chromium
        chromium.close()


def pytest_collection_finish():
    """steplab often collects garbage, which would scan every imported library each time."""
    gc.freeze()


def pytest_terminal_summary(terminalreporter):
    """Shows what a test has recorded as its `table`, a title and lines, even if it then failed."""
    for report in terminalreporter.getreports("passed") + terminalreporter.getreports("failed"):
        if table := dict(getattr(report, "user_properties", ())).get("table"):
            terminalreporter.section(table[0])
            terminalreporter.line("\n".join(table[1:]))


def _failures(done):
    """A run's JSON is long, and only its reasons help."""
    lines = done.stdout.splitlines()
    reasons = [line for line in lines if '"reason": "' in line]
    return "\n".join(reasons or lines) + "\n" + done.stderr
