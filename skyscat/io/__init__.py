"""Maps, images, series, catalogues and skyscat's own files."""
