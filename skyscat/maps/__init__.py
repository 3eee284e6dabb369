"""Maps and fields in memory, with their masks, weights, fill, units and transforms."""
