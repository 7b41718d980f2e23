"""What every command needs: Workload, Setup, Case, the base result, errors and statistics."""
