"""HTTP. Each API dialect translates to and from one request type and one event stream."""
