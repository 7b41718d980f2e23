"""`steplab import`: results that other tools measured, as runs in the store."""
