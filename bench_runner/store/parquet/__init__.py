"""The parquet files, which are derived from the records."""
