"""The figures of a report. All of matplotlib is here."""
