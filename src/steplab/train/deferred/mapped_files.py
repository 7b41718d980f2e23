"""Tells tensors that are mapped from a file, as those of safetensors are, from other memory."""

from pathlib import Path

from torch import Tensor

from steplab.train.deferred.torch_private import storage_of


def is_mapped(tensor: Tensor) -> bool:
    """Such a tensor takes no memory of its own: the system drops and rereads its pages at will."""
    storage = storage_of(tensor)
    if storage.resizable() or tensor.device.type != "cpu":
        return False
    try:
        lines = Path("/proc/self/maps").read_bytes().splitlines()
    except OSError:
        return False
    address = storage.data_ptr()
    for line in lines:
        start, _, end = line[: line.index(b" ")].partition(b"-")
        if int(start, 16) <= address < int(end, 16):
            return b" /" in line and not line.endswith(b"(deleted)")
    return False
