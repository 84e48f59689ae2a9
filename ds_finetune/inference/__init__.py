"""Using a model: generating and scoring."""
