"""Adapters for PyG, DGL and Ray. Each imports its library only when it is imported."""
