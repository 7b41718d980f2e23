"""`steplab changes`: finds shifts and drifts, in the store or in a CSV."""
