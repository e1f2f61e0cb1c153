"""UnifiedTensor, and the paths that serve its rows."""
