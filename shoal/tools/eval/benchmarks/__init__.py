"""One module for each multiple-choice benchmark, which `shoal eval` finds by its name."""
