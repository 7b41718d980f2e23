"""What a worker finds out about its machine and its links, for `doctor`."""
