"""The tables of a report. `table.py` writes each as CSV, Markdown and LaTeX."""
