"""Seeds become samples, and samples fetched batches, ahead of the trainer."""
