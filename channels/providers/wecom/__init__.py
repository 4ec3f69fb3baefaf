"""WeCom apps and group robots."""
