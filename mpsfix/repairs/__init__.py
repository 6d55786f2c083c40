"""The fixes that each mend one fault of a library, of torch or of Metal."""
