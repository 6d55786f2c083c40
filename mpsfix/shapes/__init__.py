"""Padding that nobody sees. docs/padding.md explains the rules."""
