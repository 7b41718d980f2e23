"""What a worker process does to one case."""
