"""The CSVs and the archive of PyTorch's dynamo benchmarks."""
