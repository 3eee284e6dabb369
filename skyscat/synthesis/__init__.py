"""Making fields from their statistics: synthesis and separation."""
