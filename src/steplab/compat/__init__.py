"""Other tools' files: PyTorch's benchmark CSVs, the BERT scan's logs, and plain CSV."""
