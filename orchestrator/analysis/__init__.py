"""From stored runs to numbers, tests and sentences. Nothing here draws."""
