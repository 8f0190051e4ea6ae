"""The APIs. Each reads a body into a `ParsedRequest`, and writes `ChoiceStep`s as its reply."""
