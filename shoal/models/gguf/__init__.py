"""GGUF files: finding them, and translating their metadata into a Hugging Face model's files."""
