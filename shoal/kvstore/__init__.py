"""Page accounting and prefix hashes. Integers and lists only: no tensors."""
