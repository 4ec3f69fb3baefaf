"""The files of the archive: their format, and where they are stored."""
