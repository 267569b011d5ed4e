"""Configs: their keys, how they are read and watched, and the values that are inferred."""
