"""Vision encoders, which turn an image into embeddings for the decoder."""
