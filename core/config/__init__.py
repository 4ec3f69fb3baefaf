"""The models of the configuration file."""
