"""New weights for a model that is loaded: checking them, and staging them in host memory."""
