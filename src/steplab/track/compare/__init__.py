"""`steplab compare`: two stored runs, case by case."""
