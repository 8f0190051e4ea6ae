"""What speculative decoding gains."""
