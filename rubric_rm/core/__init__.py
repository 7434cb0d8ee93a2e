"""The types and errors that every other package uses."""
