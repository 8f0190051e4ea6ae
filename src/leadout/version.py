"""The version of the installed package."""

from importlib import metadata


def installed_version() -> str:
    try:
        return metadata.version("leadout")
    except metadata.PackageNotFoundError:
        return "(not installed)"
