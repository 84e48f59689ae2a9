"""One rank's work."""
