"""Host memory: shared segments, wrapped buffers and their pins. It knows nothing of rows."""
