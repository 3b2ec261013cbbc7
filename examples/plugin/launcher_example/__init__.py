"""An example of a package that extends recipe-launcher. docs/extending.md explains it."""
