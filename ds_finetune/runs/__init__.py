"""The run folder, and what people are shown of it."""
