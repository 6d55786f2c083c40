"""Gathers an evaluation's predictions in bounded memory. docs/development/evaluation.md explains how."""
