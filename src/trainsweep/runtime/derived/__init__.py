"""Derives a raw data set and a batch transform from a data set's stock torchvision transforms."""
