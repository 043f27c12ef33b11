"""The engine: scheduling, running and sampling steps, and turning text to tokens and back."""
