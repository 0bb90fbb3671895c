"""What runs beside the model: set-up, warm-up, the clock, and real training."""
