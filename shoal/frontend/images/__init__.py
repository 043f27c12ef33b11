"""Images in a chat: from a URL or a file's bytes, to resized pixels and their place in a prompt."""
