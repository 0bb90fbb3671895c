"""`make gpu-check`: the first check of a real GPU, in under ten minutes. See docs/testing.md."""
