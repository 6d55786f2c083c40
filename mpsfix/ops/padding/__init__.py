"""Rounds the lengths of a backbone's call up to a few. docs/padding.md explains when."""
