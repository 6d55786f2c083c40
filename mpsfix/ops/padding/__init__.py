"""Rounds the lengths of a backbone's call up to a few. docs/development/padding.md explains when."""
