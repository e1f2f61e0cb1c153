"""Named tables."""
