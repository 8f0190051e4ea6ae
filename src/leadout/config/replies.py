"""The sizes of the server's store of replies, which the memory plan needs too."""

# All of it without a folder, and otherwise what the disk does not take.
REPLY_MEMORY_BYTES = 32 * 2**20
REPLY_DISK_BYTES = 2**30
LEAST_REPLY_BYTES = 10**6
