"""Step 1 of an audit: run the model without a trace, and note what its modules and its attention are given."""
