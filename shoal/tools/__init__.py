"""Tools built on the public interface."""
