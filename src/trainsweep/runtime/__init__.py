"""What runs beside the model on both paths: under `Trainer`, and inside a user's own script.

It knows no `Workload`. A script's Python may be 3.9, so these modules keep to that.
"""
