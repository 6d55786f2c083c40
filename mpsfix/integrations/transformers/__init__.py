"""What is known of a transformers model, read from the model without running it."""
