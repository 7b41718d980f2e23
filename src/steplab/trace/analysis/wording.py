"""Words and numbers for the sentences of findings and diffs."""

IDLE_NAMES = {
    "host": "waiting for the host",
    "data": "waiting for data loading",
    "sync": "idling around synchronisation",
    "rank": "waiting for another rank",
    "queue": "idling between queued kernels",
}


def duration(us: float) -> str:
    if us < 999.5:
        return f"{us:.3g} µs"
    return f"{us / 1e3:.3g} ms" if us < 999_500 else f"{us / 1e6:,.2f} s"
