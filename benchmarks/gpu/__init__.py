"""The cuda back end, on a card or compiled for one."""
