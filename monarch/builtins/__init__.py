"""Remote functions that come with the tensor engine."""
