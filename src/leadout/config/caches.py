"""The sizes of the caches in the host's memory that the plan counts beside the KV cache."""

# Token ids of some 25 conversations of 240,000 tokens.
TOKEN_CACHE_BYTES = 32 * 2**20
# All that drafting keeps of texts. A conversation of 240,000 tokens takes an eighth of it.
DRAFT_MEMORY_BYTES = 64 * 2**20
# The tokens of a request that a cheap head can draft besides its likely ones.
REQUEST_HEAD_ROWS = 128
