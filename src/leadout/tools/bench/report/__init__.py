"""Results as blocks of plain text and numbers, and the three ways of showing them."""
