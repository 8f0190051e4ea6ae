"""The version of the installed package."""

from importlib import metadata


def installed_version() -> str:
    try:
        return metadata.version("leadout")
    except metadata.PackageNotFoundError:  # run from a checkout that was never installed
        return "unknown"
