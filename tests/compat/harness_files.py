"""Made-up files in the forms of the dynamo harness."""

import random
from datetime import date, timedelta

STEM = "inductor_torchbench_amp_training_cuda"
HEADER = (
    "dev,name,batch_size,speedup,abs_latency,compilation_latency,compression_ratio,"
    "eager_peak_mem,dynamo_peak_mem,calls_captured,unique_graphs,graph_breaks\n"
)
PERFORMANCE = HEADER + (
    "cuda,fast,16,2.25,10.5,41.25,1.25,5,4,900,2,1\n"
    "cuda,slow,8,0.5,20.25,12.5,0.5,1,2,80,1,0\n"
    "cuda,cheat,4,9.5,1.5,3.5,1,2,2,10,1,0\n"
    "cuda,huge,1,3.5,300.5,99.5,1,30,30,10,1,0\n"
    "cuda,crash,0,0,0,0,0,0,0,0,0,0\n"
)
ACCURACY = (
    "dev,name,batch_size,accuracy,unique_graphs,graph_breaks\n"
    "cuda,fast,4,pass,2,1\n"
    "cuda,slow,4,pass,1,0\n"
    "cuda,cheat,4,fail_accuracy,1,0\n"
    "cuda,huge,4,pass_due_to_skip,0,0\n"
    "cuda,crash,4,pass,1,0\n"
    "cuda,hungry,0,eager_1st_run_OOM,0,0\n"
)


def write_night(folder, performance=PERFORMANCE, accuracy=ACCURACY):
    folder.mkdir(parents=True, exist_ok=True)
    for kind, text in (("performance", performance), ("accuracy", accuracy)):
        (folder / f"{STEM}_{kind}.csv").write_text(text)
    return folder


def write_archive(folder, nights):
    """Across a new year. `slows` is 20% slower from night 12, `breaks` crashes from night 18,
    and `leaves` is gone from night 15."""
    rng, lookup = random.Random(0), ""
    for night in range(nights):
        day = date(2022, 12, 20) + timedelta(night)
        name = f"day_{day:%j_%m_%d_%y}_performance_amp_{100 + night}"
        lookup += f"{day:%j},performance,amp,{name}\n"
        performance, accuracy = HEADER, "dev,name,batch_size,accuracy\n"
        for model in ("steady", "slows", "breaks", "leaves")[: 4 if night < 15 else 3]:
            ms = rng.gauss(10, 0.05) * (1.2 if model == "slows" and night >= 12 else 1)
            crashed = model == "breaks" and night >= 18
            figures = "0,0.0" if crashed else f"32,{20 / ms:.4f},{ms:.4f},30,1,2,2,9,1,0"
            performance += f"cuda,{model},{figures}\n"
            accuracy += f"cuda,{model},4,{'fail_to_run' if crashed else 'pass'}\n"
        write_night(folder / name, performance, accuracy)
    (folder / "lookup.csv").write_text(lookup)
    return folder
