"""Gets the weights that a run scores, by loading, converting or training them."""
