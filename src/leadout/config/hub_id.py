"""The spelling of a model on the Hub: REPOSITORY, REPOSITORY:QUANT or REPOSITORY:FILE."""


def split_hub_id(model: str) -> tuple[str, str] | None:
    """The repository and the choice, which may be empty. `None` if it can only be a path."""
    repository, _, choice = model.partition(":")
    is_path = repository.startswith(("/", ".", "~")) or repository.count("/") > 1
    return None if is_path or repository.endswith(".gguf") else (repository, choice)
