"""`unpack`: a dataset as plain files, for tools that do not read shards."""
