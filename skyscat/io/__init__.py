"""A reader for each format, which hands over arrays and what the header says; and writing files whole."""
