"""Options, each declared once with its choices. Imports no torch."""
