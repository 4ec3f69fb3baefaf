"""Activities: one thin class for each group. All I/O of the workflows happens here."""
