"""Compiles, loads and launches what is in csrc/."""
