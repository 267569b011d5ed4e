"""Sequences, and the plan of each step."""
