"""One module for each library: where a step meets it, and what is known of its models and callers."""
