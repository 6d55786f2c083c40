"""Hook points and helpers that several fixes share."""
