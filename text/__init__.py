"""Human-readable text: parsed once, then rendered and split for each channel."""
