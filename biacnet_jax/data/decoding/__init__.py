"""Decodes the bytes of an image file to 8-bit RGB, with its EXIF orientation applied."""
