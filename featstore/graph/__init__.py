"""Topology, sampling and batches."""
