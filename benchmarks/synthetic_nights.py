"""A synthetic year of nights with the zoo's model names, to time and screenshot the report."""

import itertools
import math
import random
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path

from steplab.check.result import CheckResult, Compilation
from steplab.core.environment import Environment, Git, Gpu, Hardware
from steplab.core.setup import Setup
from steplab.store.nights import NightInfo
from steplab.store.store import Store
from steplab.trace.profile.result import ProfileResult
from steplab.trace.result import TraceDigest
from steplab.track.nightly.result import NightlyResult
from steplab.zoo import catalogue

GPU = Gpu(name="Synthetic GPU", memory_mb=80_000, capability="9.0")
MACHINE = Hardware(cpu="Synthetic CPU", cores=32, cpus=64, memory_mb=256_000, gpus=[GPU])
SUITES = ("torchbench", "huggingface", "timm")
SETUPS = list(itertools.product(("inductor", "cudagraphs"), ("amp-bf16", "fp32")))
OPERATORS = "mm addmm bmm convolution native_layer_norm gelu _softmax add mul copy_ sum view"
LAST_NIGHT = datetime(2026, 3, 31, 2, tzinfo=UTC)
WRONG = "the gradient of encoder.layer.3.output.dense.weight is off by 12%"


@dataclass
class Model:
    name: str
    suite: str
    setup: Setup
    eager_ms: float
    speedup: float
    memory_mb: float
    compile_s: float
    shares: dict[str, float]
    slowdowns: dict[int, float] = field(default_factory=dict)
    """The factor on the step time, by the night on which it begins."""
    broken: range = range(0)


def fill(folder: Path, nights: int, cases: int) -> None:
    rng = random.Random(0)
    models = _models(cases, rng)
    _add_changes(models, nights, rng)
    with Store(folder, create=True) as store:
        for night in range(nights):
            if night % 97 in (50, 51) and night < nights - 10:  # the machine was down
                continue
            started = LAST_NIGHT - timedelta(days=nights - 1 - night)
            results = [_result(model, night, rng) for model in models]
            info = NightInfo(sweep="synthetic data")
            store.add_run(results, _environment(night), started, night=info)


def _models(cases: int, rng: random.Random) -> list[Model]:
    zoo = catalogue.entries().values()
    suites = [[(e.name, suite) for e in zoo if suite in e.suites] for suite in SUITES]
    mixed = (each for row in itertools.zip_longest(*suites) for each in row if each)
    models = []
    for (name, suite), (backend, precision) in itertools.product(dict(mixed).items(), SETUPS):
        keys = {"compile": backend, "precision": precision, "batch": 32, "threads": 8}
        weights = [rng.lognormvariate(-rank / 3, 0.5) for rank in range(len(OPERATORS.split()))]
        compiles, half = backend == "inductor", precision != "fp32"
        model = Model(
            name,
            suite,
            Setup(device="cuda", accum=1, global_batch=32, **keys),
            eager_ms=rng.lognormvariate(4.2, 0.7),
            speedup=rng.lognormvariate(0.25 + 0.2 * half if compiles else 0.08 + 0.06 * half, 0.08),
            memory_mb=rng.lognormvariate(8.3, 0.6),
            compile_s=rng.lognormvariate(3.5 if compiles else 2.0, 0.45),
            shares={
                f"aten::{operator}": weight / sum(weights)
                for operator, weight in zip(OPERATORS.split(), weights, strict=True)
            },
        )
        models.append(model)
    return models[:cases]


def _add_changes(models: list[Model], nights: int, rng: random.Random) -> None:
    """Adds fixed regressions, compiler releases that help, and a few changes in the last nights."""
    for model in rng.sample(models, len(models) // 12):
        start, size = rng.randrange(nights * 5 // 6), rng.uniform(1.04, 1.25)
        model.slowdowns |= {start: size, start + rng.randint(5, 12): 1 / size}
    for model in rng.sample(models, len(models) // 30):
        start = rng.randrange(nights * 5 // 6)
        model.broken = range(start, start + rng.randint(2, 9))
    for model in models:
        if model.setup.compile == "inductor":
            model.slowdowns[120 * rng.randint(1, 2)] = rng.uniform(0.85, 0.96)
    models[0].slowdowns[nights - 4] = 1.12
    models[5].slowdowns[nights - 6] = 0.91
    models[4].broken = range(nights - 1, nights)


def _environment(night: int) -> Environment:
    return Environment(
        host="synthetic",
        platform="Linux",
        hardware=MACHINE,
        versions={"python": "3.11.9", "torch": f"2.{11 + night // 120}.0"},
        flags={},
        git=Git(commit=f"{random.Random(night).getrandbits(160):040x}", dirty=False),
    )


def _result(model: Model, night: int, rng: random.Random) -> NightlyResult:
    case = {"workload": model.name, "setup": model.setup}
    breaks = len(model.name) % 3
    if night in model.broken:
        check = CheckResult(**case, status="wrong", reason=WRONG, origin="encoder.layer.3.output")
        found = {"reason": WRONG, "check": check, "graph_breaks": breaks}
        return NightlyResult(**case, **found, suite=model.suite, status="wrong")
    slowdown = math.prod(size for start, size in model.slowdowns.items() if start <= night)
    usual_ms, noise = model.eager_ms / model.speedup, rng.gauss(1, 0.008)
    speedup, compile_s = model.speedup / slowdown / noise, model.compile_s * rng.gauss(1, 0.03)
    operators = {name: 1000 * usual_ms * noise * share for name, share in model.shares.items()}
    operators = {name: round(us * min(1, slowdown)) for name, us in operators.items()}
    operators["aten::native_layer_norm"] += round(1000 * usual_ms * max(0, slowdown - 1))
    step_us = sum(operators.values())
    phases = {"forward": 0.31 * step_us, "backward": 0.6 * step_us, "optimizer": 0.09 * step_us}
    digest = TraceDigest(
        step_us=step_us,
        steps=3,
        cpu_only=False,
        idle_us={},
        operators_us=operators,
        kernels_us={},
        phases_us=phases,
    )
    compiled = Compilation(
        graphs=1 + breaks, graph_breaks=breaks, compile_s=compile_s, cache="cold"
    )
    return NightlyResult(
        **case,
        suite=model.suite,
        status="ok",
        checked=True,
        step_ms=model.eager_ms / speedup,
        speedup=speedup,
        speedup_ci=(speedup * 0.99, speedup * 1.01),
        peak_memory_mb=model.memory_mb * rng.gauss(1, 0.002),
        memory_ratio=model.speedup**0.3 * rng.gauss(1, 0.004),
        compile_s=compile_s,
        compile_cache="cold",
        graphs=compiled.graphs,
        graph_breaks=breaks,
        check=CheckResult(**case, status="ok", resolution=5e-5, error=3e-7, compilation=compiled),
        profile=ProfileResult(**case, status="ok", digest=digest),
    )
