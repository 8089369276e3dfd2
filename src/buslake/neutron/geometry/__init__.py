"""Where each pixel is, from NeXus structures and instrument definitions."""
