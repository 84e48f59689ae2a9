"""The model that a run starts from: its files, shape and tokenizer."""
