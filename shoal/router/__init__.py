"""The HTTP gateway: the OpenAI dialect in, a replica chosen, tokens back out."""
