"""Locates the files that are not code. They lie beside the package in a checkout, and inside it in a wheel."""

from pathlib import Path

PACKAGE = Path(__file__).parent
_ROOT = PACKAGE / "bundled" if (PACKAGE / "bundled").is_dir() else PACKAGE.parent

COLLECTION = _ROOT / "recipes_collection"
CATALOGUE = COLLECTION / "_catalogue"
TEMPLATES = _ROOT / "templates"
CONSTRAINTS = _ROOT / "constraints.txt"
