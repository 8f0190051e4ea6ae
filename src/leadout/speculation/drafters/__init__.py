"""The sources of drafts, behind one interface."""
