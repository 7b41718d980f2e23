"""Run under torchrun on 2 or 4 ranks, with a folder and optionally a word to select scenarios by.
Writes each scenario's traceback, or null, to FOLDER/RANK, and a checkpoint to FOLDER/epoch.pt."""

import json
import os
import sys
import traceback
from pathlib import Path

import split_cases as cases
import torch

FSDP = {"dp": 2, "shard": "fsdp"}
CORE = [
    cases.tied_padded_and_clipped,
    cases.ranks_with_nothing_to_train,
    cases.overflow_in_one_place,
    cases.resumes_under_another_layout,
]
MESH = [*CORE, cases.sparse_table, cases.buffers_follow_first, cases.other_modes]
ALL = [
    *MESH,
    cases.odd_parameters_and_optimizers,
    cases.half_precisions,
    cases.compiled_and_recomputed,
    cases.resumes_bit_for_bit,
    cases.loads_weights_or_refuses,
    cases.channels_last,
    cases.hooks_and_freezing_that_cannot_be_followed,
    cases.resumes_after_unfreezing,
]
BLOCKS = [
    cases.one_block_at_a_time,
    cases.blocks_that_ranks_skip_or_repeat,
    cases.weights_used_outside_their_block,
    cases.refusals,
]
STAGES = [
    cases.scripts_draw_alike_within_a_replica,
    cases.misuse_is_refused,
    cases.state_that_moves_on_in_one_stage,
    cases.copies_of_a_tied_weight_start_alike,
]
LAYOUTS = {
    2: [
        (FSDP, ALL + BLOCKS),
        ({"pp": 2, "schedule": "interleaved", "loops": 2}, CORE[::3]),
        ({"pp": 2}, [*ALL, *STAGES, cases.stages_drop_out_independently]),
    ],
    4: [
        ({"dp": 2, "pp": 2}, [*CORE, cases.buffers_follow_first, *STAGES]),
        (
            FSDP | {"pp": 2},
            [*MESH, cases.copies_of_a_tied_weight_start_alike, cases.resumes_bit_for_bit],
        ),
        ({"pp": 4}, CORE),
    ],
}


def scenarios(ranks):
    return {
        "-".join([*(f"{key}={value}" for key, value in layout.items()), run.__name__]): (
            run,
            layout,
        )
        for layout, runs in LAYOUTS[ranks]
        for run in runs
    }


if __name__ == "__main__":
    outcomes = {}
    for name, (run, layout) in scenarios(int(os.environ["WORLD_SIZE"])).items():
        if all(word in name for word in sys.argv[2:]):
            try:
                outcomes[name] = run(layout)
            except BaseException:  # pytest's failures are not Exceptions
                outcomes[name] = traceback.format_exc()
            Path(sys.argv[1], os.environ["RANK"]).write_text(json.dumps(outcomes))
    checkpoint = cases.shuffled_epochs(1, pp=int(os.environ["WORLD_SIZE"]))
    if os.environ["RANK"] == "0":
        torch.save(checkpoint, Path(sys.argv[1], "epoch.pt"))
