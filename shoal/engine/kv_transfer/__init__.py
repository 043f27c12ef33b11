"""Moving KV pages between this engine and the cluster's KV store, or another engine."""
