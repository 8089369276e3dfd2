"""Writing Parquet files, and copying rows between them."""
