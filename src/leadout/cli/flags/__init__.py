"""From flags, configuration files and recipes to settings. Imports no torch."""
