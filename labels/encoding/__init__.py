"""From the cells of a table to features and class numbers."""
