"""What every question needs: Workload, Setup, Case, the base result, errors, statistics."""
