"""What runs inside a user's own program: it finds the training, reports on it and applies settings.

That program's Python may be 3.9 and may lack trainsweep's dependencies. So these modules import
only the standard library and torch, and the rest on the first use of a setting that needs it.
"""
