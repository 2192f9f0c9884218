"""A checkpoint's files and config, in a folder or on the hub. Nothing here knows a model type."""
