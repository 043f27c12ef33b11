"""`shoal eval`: perplexity, and multiple-choice benchmarks."""
