"""Other ways to compute the same thing, in plain torch that patches nothing."""
