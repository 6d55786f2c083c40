"""Gathers an evaluation's predictions in bounded memory. docs/evaluation.md explains how."""
