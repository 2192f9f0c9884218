"""The arithmetic. Nothing here checks its arguments: `posenc.functional` has done so."""
