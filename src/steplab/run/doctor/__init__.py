"""`steplab doctor`: a machine's hardware, and what will make its timings noisy."""
