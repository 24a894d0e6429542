"""Plain data: the options, the stored description of a sweep, its budget, its criterion and its runs."""
