"""The fixes that each repair one fault of a library, of torch or of Metal."""
