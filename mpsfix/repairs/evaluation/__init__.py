"""Gathers an evaluation's predictions in bounded memory. docs/development/repairs.md#evaluation explains how."""
