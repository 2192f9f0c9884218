"""Step 2 of an audit: run the model, and its modules alone, on made-up input."""
