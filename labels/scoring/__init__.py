"""From features and labels to each row's probable true class."""
