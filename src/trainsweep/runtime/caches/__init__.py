"""Keeping what a script computes again in each epoch: samples, and a frozen part's outputs."""
