"""The APIs. Each reads a body into a `Job`, and writes `Step`s as its reply."""
