"""Stand-ins for the system: its files in a folder, and its limit on descriptors."""


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")


def with_descriptors(limit):
    """The words before a command that may not have more, even if it asks."""
    return ["sh", "-c", f'ulimit -n {limit} && exec "$@"', "sh"]
