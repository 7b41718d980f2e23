"""`steplab doctor`: what a machine offers, and what will disturb its timings."""
