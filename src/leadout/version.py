"""The version of an installed package."""

from importlib import metadata


def installed_version(package: str = "leadout") -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:  # as in a checkout that was never installed
        return "unknown"
