"""Image sets: folders, tar shards and Arrow or Parquet tables, read in a shuffled order that can be resumed."""
