"""Step 4 of an audit: try what was fitted against the module, the whole model, its decoding and a reference."""
