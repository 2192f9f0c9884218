"""Step 5 of an audit: its result, as values, as text and as HTML."""
