"""HTTP. Each API translates to and from one request type and one event stream."""
