"""Reuses what earlier sequences have computed."""
