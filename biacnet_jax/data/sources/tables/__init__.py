"""Label tables: their file formats, and their file, label, group and split columns."""
