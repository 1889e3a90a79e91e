"""Python source as text: its names, settings, statements and layout."""
