"""Measurements, and the references that the tests share with them."""
