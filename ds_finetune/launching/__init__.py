"""Checking a request and starting its ranks."""
