"""The tier on disk: a folder of pages, and the threads that move them."""
