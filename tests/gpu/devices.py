"""The device under test. STEPLAB_TEST_DEVICE=cpu rehearses the tests where there is no GPU."""

import os

import pytest
import torch

DEVICE = os.environ.get("STEPLAB_TEST_DEVICE", "cuda")
ON = ("--device", DEVICE)
REHEARSAL = DEVICE == "cpu"
GPUS = torch.cuda.device_count()

needs_gpu = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        not (GPUS or REHEARSAL), reason="there is no GPU here, so nothing is tested"
    ),
]
needs_two = pytest.mark.skipif(GPUS < 2 and not REHEARSAL, reason="needs two GPUs")
cuda_only = pytest.mark.skipif(REHEARSAL, reason="has no counterpart on a CPU")
