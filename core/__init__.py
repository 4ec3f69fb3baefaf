"""Types, pure functions, configuration models and errors. It imports no other package of the project."""
