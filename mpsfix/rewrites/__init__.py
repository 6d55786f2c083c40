"""Other ways to compute the same thing, in plain torch. They patch nothing, and run on any device."""
