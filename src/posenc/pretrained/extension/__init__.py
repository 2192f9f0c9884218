"""Planning, writing and verifying a longer checkpoint."""
