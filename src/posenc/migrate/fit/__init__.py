"""Step 3 of an audit: find the scheme that gives what was seen, or the fault."""
