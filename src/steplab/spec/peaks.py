"""Peak rates of GPUs, from their makers' datasheets: dense, without sparsity."""

import re

# A pattern for the name that torch reports, then TFLOP/s in fp32, TF32 and 16 bits.
_PEAKS = [
    (r"V100-PCIE", 14.0, None, 112.0),
    (r"V100-SXM2", 15.7, None, 125.0),
    (r"\bT4$", 8.1, None, 65.0),
    (r"\bL4$", 30.3, 60.0, 121.0),
    (r"\bL40S$", 91.6, 183.0, 362.05),
    (r"RTX 3090$", 35.6, 35.6, 71.0),
    (r"\bA100\b", 19.5, 156.0, 312.0),
    (r"H100 PCIe", 51.2, 378.0, 756.0),
    (r"H100 80GB HBM3|\bH200$", 67.0, 494.5, 989.0),
    (r"\bB200$", 75.0, 1100.0, 2250.0),
    (r"MI210", 45.3, None, 181.0),
]
# Likewise, then the memory's GB/s.
_BANDWIDTHS = [
    (r"V100-(PCIE|SXM2)", 900),
    (r"\bT4$", 320),
    (r"\bL4$", 300),
    (r"\bL40S$", 864),
    (r"RTX 3090$", 936),
    (r"\bA100\b.*40GB", 1555),
    (r"\bA100 80GB PCIe", 1935),
    (r"\bA100-SXM4-80GB", 2039),
    (r"H100 PCIe", 2000),
    (r"H100 80GB HBM3", 3350),
    (r"\bH200$", 4800),
    (r"MI210", 1638),
]


def peak_bandwidth(gpu: str) -> float | None:
    """Bytes/s of one whole GPU's memory, or None when it is not known."""
    known = (rate * 1e9 for pattern, rate in _BANDWIDTHS if re.search(pattern, gpu))
    return None if "MIG" in gpu else next(known, None)


def peak_flops(gpu: str, precision: str) -> float | None:
    """FLOP/s of one whole GPU in that precision, or None when it is not known."""
    for pattern, fp32, tf32, half in _PEAKS:
        if re.search(pattern, gpu) and "MIG" not in gpu:
            rate = {"fp32": fp32, "tf32": tf32 or fp32}.get(precision, half)
            return rate * 1e12
    return None
