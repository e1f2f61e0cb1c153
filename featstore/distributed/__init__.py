"""Workers, and stores passed between them."""
