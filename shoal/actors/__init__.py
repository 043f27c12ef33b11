"""Ray actors: thin shells over the engine."""
