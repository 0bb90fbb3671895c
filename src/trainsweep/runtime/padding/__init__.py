"""Finding the padding in a model's input, and cutting it off."""
