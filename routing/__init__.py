"""Request and policy in, plan out. Nothing here does I/O."""
