"""Models that steplab's dependencies lack, written from their papers. One file per family."""
