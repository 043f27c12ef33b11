"""Starting or joining Ray, and the Serve application."""
