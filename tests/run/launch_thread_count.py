"""Imported by a fork server, this notes how many threads its earlier imports have left."""

import psutil

THREADS = psutil.Process().num_threads()
