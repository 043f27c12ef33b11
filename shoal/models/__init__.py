"""The decoder, and how a checkpoint is found, checked and loaded into it."""
