"""`steplab changes`: finds steps and drifts in the store's histories or in a CSV file."""
