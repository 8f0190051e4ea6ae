"""From launch commands, configuration files and recipes to settings. Imports no torch."""
