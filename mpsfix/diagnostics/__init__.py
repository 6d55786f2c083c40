"""The fixes that change no result, and tell the user about a run: warnings, advice, the summary and the timeline."""
