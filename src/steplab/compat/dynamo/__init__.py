"""The CSVs and the archive of PyTorch's benchmarks/dynamo scripts, here called the harness."""
