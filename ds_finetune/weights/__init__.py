"""Whole tensors on disk: pretrained weights in, and models out."""
