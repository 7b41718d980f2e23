#!/usr/bin/env bash
# The short form of docs/tutorial.md. Results go to steplab-results/ in the working folder.
set -euo pipefail
examples=$(realpath --relative-to=. "$(dirname "$0")")
model=$examples/bytes_lm.py:workload

ask() { printf '\n== %s\n' "$1"; }
run() { printf '\n$ steplab %s\n' "$*" && steplab "$@"; }

ask "Is it right?"
run check "$model" --compile aot_eager --precision amp-bf16
run check "$model" --pp 2 --accum 4 --oversubscribe  # two stages may share one GPU
ask "How fast are real models here?"
run bench --sweep demo
ask "Where does the time go?"
run profile "$model"
ask "What would it do, much larger, on 8 and 64 H100s?"
run predict "$model" --arg width=2048 --arg layers=24 --arg length=1025 \
    --hardware h100-sxm --precision amp-bf16 --dp 8,64
ask "Did it change?"
for _ in 1 2 3; do
    # On a laptop in use, a night may well be slower than the last. The report then shows it.
    run nightly "$examples/nights.toml" --no-report || [ $? = 1 ]
done
run report
