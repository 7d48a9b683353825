"""Logs in a CSV or Parquet file, as a dataset. MindSpore is not imported here."""
