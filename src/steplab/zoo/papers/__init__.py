"""Models that no library of ours provides, written from their papers. A file holds one family."""
