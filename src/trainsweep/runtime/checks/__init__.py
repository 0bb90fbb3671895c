"""The tests that decide whether two trainings got the same batches and made the same updates."""
